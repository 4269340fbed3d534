"""Snapshotting, importing and calling the user's code."""
