"""Finds and reads images as buckets really hold them: loose, in shards, or named by a manifest."""

from pipeline.sources.catalog import Catalog, Source
from pipeline.sources.reading import read_image, read_images
from pipeline.sources.shards import Member, read_shard

__all__ = ["Catalog", "Member", "Source", "read_image", "read_images", "read_shard"]
