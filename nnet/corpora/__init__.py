"""Recordings with their transcripts, in the layouts that people hold them in."""
