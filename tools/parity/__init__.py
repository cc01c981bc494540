"""Compare opweave with PyTorch on every architecture in transformers. See docs/parity.md."""
