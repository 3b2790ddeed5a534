"""Running a network on frames as they arrive."""
