"""Kernels that detectors share. Each treats a row alike whatever block it arrives in."""
