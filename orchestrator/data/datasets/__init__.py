"""A user's map-style PyTorch Dataset as a source of prepared data."""
