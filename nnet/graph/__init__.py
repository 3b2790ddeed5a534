"""What a network is: its nodes and descriptors, its context, its edits and its files."""
