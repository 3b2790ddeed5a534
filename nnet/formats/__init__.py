"""Kaldi's files: the token stream, config lines, matrices, tables and egs."""
