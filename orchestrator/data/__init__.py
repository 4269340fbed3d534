"""Data readers, the data cache, and batching.

`preparation.prepare_data` turns data settings into a cache entry, `tiers.open_split` opens one of
its splits, and `batch_factory` creates the batches of an open split.
"""
