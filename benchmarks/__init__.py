"""Times opweave beside its peers. See docs/speed.md."""
