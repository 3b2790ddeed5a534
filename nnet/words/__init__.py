"""What a model knows of words, and the jobs that need it: aligning, recognising and scoring."""
