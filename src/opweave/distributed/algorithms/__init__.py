"""Ways to train across processes."""
