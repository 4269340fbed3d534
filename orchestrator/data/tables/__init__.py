"""Tabular data: readers for common file formats and dialects, and the encoding of columns."""
