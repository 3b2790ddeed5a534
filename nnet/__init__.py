"""Kaldi's nnet3 in Python."""
