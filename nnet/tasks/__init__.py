"""From files to files: the Python function behind each program that converts a model, or runs one on a table."""
