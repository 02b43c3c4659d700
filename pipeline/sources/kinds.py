"""What a file's name says about it."""

import mimetypes
from typing import IO

import model

IMAGE, TAR, PARQUET, UNKNOWN = "image", "tar", "parquet", "unknown"
NOT_AN_IMAGE = "not an image"

# Looking inside each of these would cost every nightly run a request.
_OTHER_SUFFIXES = {*mimetypes.types_map, *mimetypes.encodings_map} - {".bin"} | {
    *(".aae", ".cls", ".crc", ".db", ".idx", ".jsonl", ".log", ".md", ".mkv", ".npy", ".npz"),
    *(".pkl", ".pt", ".pth", ".safetensors", ".xmp", ".yaml", ".yml", ".zst"),
    # Camera raw files would open as their thumbnails.
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"),
}
_KINDS = {
    **{suffix: f"{suffix} file" for suffix in _OTHER_SUFFIXES},
    **dict.fromkeys(model.IMAGE_SUFFIXES, IMAGE),
    **dict.fromkeys((".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"), TAR),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
}


def kind_of(path: str) -> str:
    """IMAGE, TAR, PARQUET, UNKNOWN if only its content can tell, or the reason to ignore it."""
    name = path.rpartition("/")[2].lower()
    if name.startswith("._"):
        return "macOS metadata"
    stem, dot, suffix = name.rpartition(".")
    if stem.endswith(".tar") and (kind := _KINDS.get(f".tar.{suffix}")):
        return kind
    return _KINDS.get(dot + suffix) or ("hidden file" if name.startswith(".") else UNKNOWN)


def looks_like_image(file: bytes | IO[bytes]) -> bool:
    try:
        model.upright_size(file)
    except model.ImageError as error:
        if isinstance(error.__cause__, RuntimeError | PermissionError):
            raise error.__cause__ from None  # the store failed, which says nothing of the file
        return False
    return True
