"""Validating one node: reaching its probe, discovery, and running checks there."""
