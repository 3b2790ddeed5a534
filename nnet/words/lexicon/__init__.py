"""A model's words, phones and units, read from its files or recovered from its decoding graph."""
