"""Reasons to fail an image without reading it."""

import model

NOT_A_FILE = "no such file: it is missing, is not a regular file, or its name is not UTF-8"


def too_large(size: int) -> str | None:
    if size > model.MAX_IMAGE_BYTES:
        return f"the file is too large: {size:,} bytes, and the limit is {model.MAX_IMAGE_BYTES:,}"
    return None
