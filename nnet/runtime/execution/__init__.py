"""Carrying out a plan, forward and backward."""
