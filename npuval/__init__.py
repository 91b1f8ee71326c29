"""The controller's core: everything that needs neither Prefect nor torch."""
