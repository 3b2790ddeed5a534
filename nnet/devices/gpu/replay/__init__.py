"""Recorded commands on a GPU: ordered, batched, and ready to launch again."""
