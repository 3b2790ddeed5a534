"""Kaldi's tables: archives and script files. `table` is the place to start."""
