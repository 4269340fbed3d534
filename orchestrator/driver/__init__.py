"""The driver's side of a run: its session, lifecycle, checkpoints, logging and results."""
