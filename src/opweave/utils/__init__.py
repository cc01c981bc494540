"""Tools around models and tensors."""
