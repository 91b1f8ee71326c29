"""Thin Prefect tasks over the core."""
