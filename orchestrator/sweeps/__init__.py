"""Choosing, pruning and ranking trials."""
