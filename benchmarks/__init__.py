"""The figures in the docs. Each module runs by itself: `python -m benchmarks.NAME`."""
