"""Tracing at the level of operators."""
