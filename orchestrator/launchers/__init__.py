"""Launchers, which run packs of training jobs in this process or on Ray."""
