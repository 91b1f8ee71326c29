"""Runs on the node, in its training interpreter: Python 3.9+, torch, torch_npu and numpy only."""
