"""COCO: one JSON file for each split."""

import json
import re
from collections import Counter
from functools import partial

import msgspec
import numpy as np

from pipeline import storage
from pipeline.datasets import files
from pipeline.datasets.labels import WHOLE, Boxes, Labels, Problem, Splits, tidy
from pipeline.errors import UsageError

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_TOP_LEVEL_KEY = re.compile(rb'"(images|annotations|categories|licenses)"')
_FILLER = re.compile(r"instances|annotations?|labels|result|coco", re.IGNORECASE)
_MOST_FILES = 64  # more than this is a file for each image, which is another format


# Only these fields are built: masks, most of a COCO file, are passed over.
class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | int | None = False


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def find_splits(root: str, addresses: list[str]) -> Splits:
    """A split for each COCO file among `addresses`."""
    candidates = [a for a in addresses if files.suffix(a) == ".json"]
    candidates = [a for a in candidates if not files.name(a).startswith(_OTHER_TASKS)]
    splits: Splits = {}
    for address in candidates if len(candidates) <= _MOST_FILES else ():
        if _TOP_LEVEL_KEY.search(files.read_start(address, 1 << 16).replace(b"\0", b"")):
            split = _split_name(root, address)
            split = address[len(root) + 1 :] if split in splits else split
            splits[split] = partial(read, root, address)
    return splits


def open_file(address: str) -> tuple[str, Splits]:
    """The dataset's folder and the one split, for a JSON file named directly."""
    root = files.parent(address)
    root = files.parent(root) if files.name(root).lower() == "annotations" else root
    return root, {_split_name(root, address): partial(read, root, address)}


def read(root: str, address: str) -> Labels:
    file = _parse(address)
    # pycocotools breaks ties between equal scores by image id.
    file.images.sort(key=lambda image: (isinstance(image.id, str), image.id))
    position = {str(image.id): i for i, image in enumerate(file.images)}
    if len(position) < len(file.images):
        [(twice, _)] = Counter(str(image.id) for image in file.images).most_common(1)
        raise UsageError(f"{address} gives the id {twice} to more than one image")
    kept = [a for a in file.annotations if str(a.image_id) in position]
    problems = []
    if strays := len(file.annotations) - len(kept):
        problems.append(Problem(address, "boxes dropped", "image_id is not listed", strays))

    ids, classes = _classes(address, file)
    shapes = [a.bbox if a.bbox and len(a.bbox) == 4 else (None,) * 4 for a in kept]
    corners = np.array(shapes, np.float64).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    images = files.locate([image.file_name for image in file.images], _folders(root, address))
    return Labels(
        format="COCO",
        names=tuple(ids),
        ids=tuple(ids.values()),
        images=images,
        files=images,
        sizes=np.array([(i.width or 0, i.height or 0) for i in file.images]).reshape(-1, 2),
        boxes=Boxes.of(
            [position[str(a.image_id)] for a in kept],
            corners,
            [classes.get(a.category_id, 0) for a in kept],
            crowd=[bool(a.iscrowd) for a in kept],
            areas=np.array([a.area for a in kept], np.float64),
        ),
        image_ids=[image.id for image in file.images],
        problems=problems,
    )


def _parse(address: str) -> _File:
    text = files.read_text(address)
    try:
        try:
            return msgspec.json.decode(text, type=_File, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python writes NaN, which only Python's parser reads
            return msgspec.convert(json.loads(text), _File, strict=False)
    except ValueError as error:
        raise UsageError(f"{address} is not a COCO label file: {error}") from None


def _classes(address: str, file: _File) -> tuple[dict[str, int], dict[int, int]]:
    """Each name's id, in id order, and each id's 1-based position in that order."""
    names: dict[int, str] = {}
    for category in sorted(file.categories, key=lambda category: category.id):
        if names.setdefault(category.id, name := tidy(category.name)) != name:
            raise UsageError(f"{address} gives the id {category.id} to more than one category")
    # Roboflow repeats a class as an unused parent category. A name keeps its last id.
    ids = dict(sorted({name: id for id, name in names.items()}.items(), key=lambda item: item[1]))
    position = {name: i for i, name in enumerate(ids, 1)}
    return ids, {id: position[name] for id, name in names.items()}


def _split_name(root: str, address: str) -> str:
    stated = _FILLER.sub("", files.stem(address)).strip("_-. ")
    return stated or files.split_folder(root, address) or WHOLE


def _folders(root: str, address: str) -> list[str]:
    """Where tools put a split's images, the most specific first."""
    split, beside = _split_name(root, address), files.parent(address)
    beside = files.parent(beside) if files.name(beside).lower() == "annotations" else beside
    own = [f"{split}", f"images/{split}", f"{split}/images", f"{split}2017", files.stem(address)]
    shared = [storage.join(top, name) for top in (beside, root) for name in ("images", "data")]
    last = [files.parent(address), beside, root, storage.join(root, "JPEGImages")]
    return [storage.join(root, name) for name in own] + shared + last
