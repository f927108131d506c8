"""The store: network outputs in checksummed Zarr and Parquet shards, on a disk or in S3."""

from oodlake.store.store import Store

__all__ = ["Store"]
