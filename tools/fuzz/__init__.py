"""Fuzzers for the operators and the checkpoint reader: `python -m tools.fuzz --help`."""
