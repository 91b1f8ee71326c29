"""Prefect flows. They compose and branch, nothing else."""
