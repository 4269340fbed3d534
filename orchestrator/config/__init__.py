"""Composition of Hydra configs and overrides into validated specs."""
