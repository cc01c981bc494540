"""Finds time and memory that grow faster than the job."""
