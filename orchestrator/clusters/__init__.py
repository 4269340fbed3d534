"""Cluster back ends, which provide the Ray cluster that a submitted job runs on."""
