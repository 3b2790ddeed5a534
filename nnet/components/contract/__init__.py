"""What a component is, and what the rest of nnet may ask of one. `base` is the place to start."""
