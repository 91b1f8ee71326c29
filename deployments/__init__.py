"""Prefect deployments, schedules, the local server and workers."""
