"""Byte storage: the home directory, S3, a disk cache for S3 objects, and checkpoint files."""
