"""Settles on a GPU what the simulator and the stand-in cannot. docs/gpu-check.md describes it."""
