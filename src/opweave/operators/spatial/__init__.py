"""Operators on signals, images and volumes: `(samples, channels, *positions)`."""

from opweave.operators.spatial import batch_norm, group_norm, patches, pooling, sampling, upsampling  # noqa: F401
