"""The two Parquet tables of an OUTPUT: their schema, how to read them, and their one writer."""

from pipeline.tables.reading import Output
from pipeline.tables.schema import DETECTIONS, IMAGES

__all__ = ["DETECTIONS", "IMAGES", "Output"]
