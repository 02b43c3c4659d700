"""Pascal VOC: one XML file for each image, with splits as lists in ImageSets/Main or as folders."""

import posixpath
from collections import defaultdict
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from pipeline import storage
from pipeline.datasets import files
from pipeline.datasets.labels import WHOLE, Boxes, Labels, Problem, Splits, tidy
from pipeline.errors import UsageError

_LISTS = "/ImageSets/Main/"
_TRUE = ("1", "1.0", "true", "yes")
_tidy = lru_cache(4096)(tidy)  # a million objects then share a few strings


class _Annotation(NamedTuple):
    filename: str
    size: tuple[float, float]
    names: tuple[str, ...]
    numbers: tuple[float, ...]  # xmin, ymin, xmax, ymax and difficult, for each object in turn


def find_splits(root: str, addresses: list[str]) -> Splits:
    if not (xmls := [a for a in addresses if files.suffix(a) == ".xml"]):
        return {}
    groups = defaultdict(list)
    for address in addresses:
        if _LISTS in address and files.suffix(address) == ".txt":
            groups[files.stem(address)].append(address)  # VOC2007 and VOC2012 add up
    if groups:  # `cat_train` is a list for image classification, beside `train`
        splits = [s for s in groups if "_" not in s or s.rpartition("_")[2] not in groups]
        return {s: partial(_read_listed, root, groups[s], addresses) for s in splits}
    for address in xmls:
        groups[files.split_folder(root, address) or WHOLE].append(address)
    return {
        split: partial(_read_unlisted, root, group, addresses) for split, group in groups.items()
    }


def _read_unlisted(root: str, xmls: list[str], addresses: list[str]) -> Labels:
    """Here an image without a file may be empty or just not labelled yet, so it is only named."""
    labels = _read(root, xmls, addresses, [])
    folders, used = set(map(files.parent, labels.images)), set(labels.images)
    for image in filter(files.is_image, addresses):
        if image not in used and files.parent(image) in folders:
            labels.problems.append(Problem(image, "images not used", "no label file"))
    return labels


def _read_listed(root: str, lists: list[str], addresses: list[str]) -> Labels:
    xmls = {posixpath.splitext(a)[0].lower(): a for a in addresses if files.suffix(a) == ".xml"}
    listed, problems = {}, []
    for address in lists:
        folder = address.rpartition(_LISTS)[0] + "/Annotations/"
        for line in files.read_lines(address):
            # Some lists give file names, or add a column.
            names = (line, posixpath.splitext(line)[0], line.split()[0], files.stem(line))
            if xml := next(filter(None, (xmls.get((folder + n).lower()) for n in names)), None):
                listed[xml] = True
            else:
                problems.append(Problem(f"{folder}{line}.xml", "images left out", "no such file"))
    return _read(root, list(listed), addresses, problems)


def _read(root: str, xmls: list[str], addresses: list[str], problems: list[Problem]) -> Labels:
    annotations = files.for_each(_parse, xmls)
    by_stem = defaultdict(list)
    for address in filter(files.is_image, addresses):
        by_stem[files.stem(address)].append(address)

    def image_of(xml: str, filename: str) -> str:
        # The name inside the file goes stale when files are renamed, so the file's own is first.
        split = files.split_folder(root, xml)
        for name in xml, filename:
            found = by_stem.get(files.stem(name), ())
            if found := [a for a in found if not split or split == files.split_folder(root, a)]:
                near = {*xml.split("/"), "JPEGImages", filename}
                return max(found, key=lambda address: len(near.intersection(address.split("/"))))
        folder = files.parent(xml).replace("/Annotations", "/JPEGImages")
        return f"{folder}/{files.stem(xml)}{posixpath.splitext(filename)[1] or '.jpg'}"

    names = [name for annotation in annotations for name in annotation.names]
    position = {name: i for i, name in enumerate(sorted(set(names) - {""}), 1)}
    table = np.fromiter(chain.from_iterable(a.numbers for a in annotations), float).reshape(-1, 5)
    corners = table[:, :4]
    # Corners are 1-based and inclusive. A stray click, with equal corners, stays empty.
    corners[:, :2] -= corners[:, :2] < corners[:, 2:]
    return Labels(
        format="VOC",
        names=tuple(position),
        ids=tuple(position.values()),
        images=[image_of(xml, a.filename) for xml, a in zip(xmls, annotations, strict=True)],
        files=xmls,
        sizes=np.array([annotation.size for annotation in annotations]).reshape(-1, 2),
        boxes=Boxes.of(
            [i for i, annotation in enumerate(annotations) for _ in annotation.names],
            corners,
            [position.get(name, 0) for name in names],
            difficult=table[:, 4],
        ),
        problems=problems,
    )


def _parse(address: str) -> _Annotation:
    try:
        root = ElementTree.fromstring(storage.read(address).lstrip())
        if "}" in root.tag:
            for element in root.iter():
                element.tag = element.tag.rpartition("}")[2]  # drop the namespace
        if root.tag.lower() != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        names, numbers = [], list[float]()
        for item in root.findall("object"):
            names.append(_tidy(item.findtext("name", "")))
            text = _child(item, "bndbox").findtext
            corners = text("xmin"), text("ymin"), text("xmax"), text("ymax")
            numbers += [float(corner or "nan") for corner in corners]
            numbers.append(item.findtext("difficult", "").strip().lower() in _TRUE)
        size = _child(root, "size")
        width, height = (
            float(size.findtext(side, "").strip() or 0) for side in ("width", "height")
        )
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UsageError(f"{address} is not a Pascal VOC label file: {error}") from None
    filename = files.name(root.findtext("filename", "").strip().replace("\\", "/"))
    return _Annotation(filename, (width, height), tuple(names), tuple(numbers))


def _child(element: ElementTree.Element, tag: str) -> ElementTree.Element:
    child = element.find(tag)
    return ElementTree.Element(tag) if child is None else child
