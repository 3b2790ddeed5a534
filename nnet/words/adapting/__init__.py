"""Teaching a decoder the words and phrases of a text. `graphs` is the place to start."""
