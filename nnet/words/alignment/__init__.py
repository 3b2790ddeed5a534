"""Finding when each word of a transcript is spoken."""
