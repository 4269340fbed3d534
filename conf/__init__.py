"""The built-in Hydra configs, installed as orchestrator.conf."""
