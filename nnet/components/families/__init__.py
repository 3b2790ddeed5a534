"""The components that Kaldi has, a file for each family. Each is what a user could have written."""
