"""Running a network on whole utterances. `utterances` is the place to start."""
