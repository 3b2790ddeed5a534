"""Kaldi's layers, with a file for each family. Importing a file registers its layers."""

from nnet.xconfig.families import convolution, dense, features, gru, lstm, single, windows  # noqa: F401
