"""The parts that `nn.Module` is assembled from."""
