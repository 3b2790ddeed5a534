"""Kaldi's pitch features. `tracker` has the method."""
