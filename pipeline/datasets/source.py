"""Recognises a dataset's format and splits from its path."""

import os
import re
from dataclasses import dataclass

import numpy as np

from model import ImageError, upright_size
from pipeline import storage
from pipeline.datasets import coco, files, voc, yolo
from pipeline.datasets.check import check_labels
from pipeline.datasets.dataset import Dataset
from pipeline.datasets.labels import SPLIT_NAMES, Labels, Splits
from pipeline.errors import UsageError
from pipeline.retries import Missing

_YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class DatasetSource:
    root: str
    readers: Splits

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self.readers)

    def find_split(self, wanted: str) -> str | None:
        """The split of that name, else the one that means it: `val` finds `valid` or `val2017`."""
        if wanted in self.readers:
            return wanted
        usual = next((names for names in SPLIT_NAMES.values() if wanted in names), (wanted,))
        alike = [s for s in self.splits if set(re.findall("[a-z]+", s.lower())) & set(usual)]
        return alike[0] if len(alike) == 1 else None

    def default_split(self, preferred: str) -> str:
        """The `preferred` split or, if there is but one, that."""
        return self.splits[0] if len(self.splits) == 1 else self._named(preferred)

    def labels(self, split: str) -> Labels:
        """A split as its label files have it. No image is opened."""
        return self.readers[self._named(split)]()

    def read(self, split: str) -> Dataset:
        """A split, checked against the header of each image."""
        labels = self.labels(split)
        measured = files.for_each(_size_or_cause, labels.images)
        unusable = {i: cause for i, cause in enumerate(measured) if isinstance(cause, str)}
        sizes = np.array([(0, 0) if isinstance(size, str) else size for size in measured], int)
        title = f"{labels.format} split {self._named(split)}"
        dataset, _ = check_labels(labels, sizes.reshape(-1, 2), unusable, title)
        if not dataset.images:
            first = next((f"; {p.file}: {p.cause}" for p in dataset.check.problems), "")
            raise UsageError(f"the {title} of {self.root} has no usable image{first}")
        return dataset

    def _named(self, split: str) -> str:
        if found := self.find_split(split):
            return found
        choices = ", ".join(self.splits)
        raise UsageError(f"{self.root} has no split {split!r}; choose one of: {choices}")


def open_dataset(path: str | os.PathLike[str]) -> DatasetSource:
    """Open a dataset's folder, its COCO JSON file, or its YOLO YAML file."""
    address = storage.canonical(path)
    if not storage.stat(address):
        root, splits = address, _search(address)
    elif files.suffix(address) in _YAML:
        root, splits = files.parent(address), yolo.open_config(address)
    elif files.suffix(address) == ".json":
        root, splits = coco.open_file(address)
    else:
        splits = {}
    if not splits:
        raise UsageError(
            f"{address} is not a dataset: expected COCO JSON, Pascal VOC XML, or YOLO labels "
            "with a YAML file (`names`, and `train` or `val`) or classes.txt"
        )
    return DatasetSource(root, splits)


def _search(root: str) -> Splits:
    def children(folder: str) -> list[str]:
        return [storage.join(folder, n) for n in storage.names(folder) if not n.startswith(".")]

    def configured(addresses: list[str]) -> Splits:
        configs = {a: yolo.open_config(a) for a in addresses if files.suffix(a) in _YAML}
        if len(found := [address for address, splits in configs.items() if splits]) > 1:
            raise UsageError(f"{root} holds several datasets; name one of: {', '.join(found)}")
        return configs[found[0]] if found else {}

    if not (top := children(root)):
        raise UsageError(f"{root} does not exist, or is empty")
    # The usual places first: they spare listing every image.
    if splits := coco.find_splits(root, children(f"{root}/annotations")) or configured(top):
        return splits
    everything = files.files_under(root)
    return (
        configured(everything)
        or voc.find_splits(root, everything)
        or yolo.find_splits(root, everything)
        or coco.find_splits(root, everything)
    )


def _size_or_cause(address: str) -> tuple[int, int] | str:
    """The size from as little of the file as will do, or why the image is unusable."""
    # Only in these formats does a header that parses hold the orientation too.
    header_first = files.suffix(address) in (".jpg", ".jpeg", ".png")
    for length in (1 << 13, 1 << 18, None) if header_first else (None,):
        try:
            return upright_size(files.read_start(address, length))
        except Missing:
            return "the image is missing"
        except ImageError as error:
            cause = str(error)
    return cause
