"""The streamed tier: image folders that are read from disk or S3 and decoded in every epoch."""
