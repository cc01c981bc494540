"""`torchgen`'s names for opweave's schema model and variant generation."""
