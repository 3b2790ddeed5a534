"""A run of many epochs: its loop, schedule, folder and checkpoints."""
