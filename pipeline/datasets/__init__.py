"""Labelled images in COCO, Pascal VOC or YOLO layout, read into one checked form."""

from pipeline.datasets.check import LabelCheck, check_labels
from pipeline.datasets.dataset import Dataset, Sample
from pipeline.datasets.labels import Boxes, Labels
from pipeline.datasets.source import DatasetSource, open_dataset

__all__ = [
    "Boxes",
    "Dataset",
    "DatasetSource",
    "LabelCheck",
    "Labels",
    "Sample",
    "check_labels",
    "open_dataset",
]
