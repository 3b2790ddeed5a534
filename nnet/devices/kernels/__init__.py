"""The kernel language: expressions, their traces and their derivatives."""
