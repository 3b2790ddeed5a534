"""Kaldi's tables: archives and script files. Start at table.py, which reads a table in order and writes one."""
