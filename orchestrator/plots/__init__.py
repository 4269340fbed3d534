"""Matplotlib plots of runs and sweeps."""
