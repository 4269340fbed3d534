"""Terminal output: progress displays, tables and JSON."""
