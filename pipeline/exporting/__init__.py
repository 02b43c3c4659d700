"""A run's detections in other tools' formats."""

from pipeline.exporting.command import Export, export

__all__ = ["Export", "export"]
