"""Reasons to fail an image without reading it."""

import socket
from pathlib import Path

import model
from pipeline import storage
from pipeline.errors import RunError

NOT_A_FILE = "no such file: it is missing, is not a regular file, or its name is not UTF-8"


def too_large(size: int) -> str | None:
    if size > model.MAX_IMAGE_BYTES:
        return f"the file is too large: {size:,} bytes, and the limit is {model.MAX_IMAGE_BYTES:,}"
    return None


def vanished(address: str, listed_size: int) -> str:
    """The cause for a missing file. If its whole folder is missing, the file is not to blame."""
    if listed_size > 0 and storage.is_local(address) and not Path(address).parent.is_dir():
        raise RunError(
            f"{address} was listed, but its folder is not on {socket.gethostname()}: "
            "every node must see a local INPUT at the same path"
        )
    return NOT_A_FILE
