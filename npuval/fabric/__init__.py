"""Collectives between nodes: who meets whom, and which node or path is to blame."""
