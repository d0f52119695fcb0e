"""Checks shard8 on real GPUs. docs/gpu.md describes it."""
