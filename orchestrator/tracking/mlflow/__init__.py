"""The export of journals to MLflow, and the queries, model registry and UI of a tracking store."""
