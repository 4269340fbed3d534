"""Immutable, validated settings. The field names are the documented setting keys."""
