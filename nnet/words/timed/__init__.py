"""Words with their times, as aligning and transcribing give them, and the files that hold them."""
