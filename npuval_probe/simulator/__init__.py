"""Simulated Ascend cards: stand-ins for `torch_npu`, `npu-smi` and `hccn_tool`."""
