"""Decoding with Vosk, and counting its errors."""
