"""Model bundles: serialization, loading, prediction and evaluation."""
