"""PyTorch's operator stack, rebuilt in Python."""
