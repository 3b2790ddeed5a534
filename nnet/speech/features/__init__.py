"""Kaldi's features of sound, and their normalisation."""
