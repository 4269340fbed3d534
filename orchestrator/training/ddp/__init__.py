"""Data-parallel training of one job on several ranks, with the results of a single rank."""
