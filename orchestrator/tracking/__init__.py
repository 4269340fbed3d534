"""The journal of a run or sweep: its typed records, its replica and its export to MLflow."""
