"""Bytes in and out: files and pipes, and Kaldi's token stream on top of them."""
