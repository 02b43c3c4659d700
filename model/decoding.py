"""Image files to upright 8-bit RGB arrays. Safe to call from many threads."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_IMAGE_PIXELS = 500_000_000  # the largest phone and camera photos have 200 to 400 million
MAX_IMAGE_BYTES = 2**30

# Content picks the decoder, never the name. Formats that run a program (EPS) are left out.
_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .pjpeg .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp .dib",
    "GIF": ".gif",
    "JPEG2000": ".jp2 .j2k .jpf .jpx",
    "PPM": ".ppm .pgm .pbm .pnm",
    "PSD": ".psd",
    "QOI": ".qoi",
    "TGA": ".tga",
}
IMAGE_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())  # lower case, with the dot

_END_OF_JPEG = b"\xff\xd9"
_CUT_SHORT = "the file is truncated: its pixel data ends early"


class ImageError(ValueError):
    """These bytes are not a usable image. The message is the cause."""


def decode_image(data: bytes) -> np.ndarray:
    """Decode a file's first frame to an upright, contiguous uint8 array [height, width, 3]."""
    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(f"{len(data):,} bytes is over the limit of {MAX_IMAGE_BYTES:,}")
    with _opened(io.BytesIO(data)) as image:
        pixels = _decode_plain_jpeg(image, data)
        return to_rgb_array(image) if pixels is None else _turn(pixels, _orientation(image))


def upright_size(file: bytes | IO[bytes]) -> tuple[int, int]:
    """The (width, height) that `decode_image` would give, from the header alone."""
    with _opened(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
        return (image.height, image.width) if _orientation(image) >= 5 else image.size


def to_rgb_array(image: Image.Image) -> np.ndarray:
    """A PIL image of any mode as an upright uint8 array [height, width, 3]. Alpha is dropped."""
    orientation = _orientation(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_to_eight_bits(image))
    elif image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB warns if the palette has alpha
    return _turn(np.array(image if image.mode == "RGB" else image.convert("RGB")), orientation)


@cache
def _pillow_formats() -> tuple[str, ...]:
    """Load the decoders on first use, and lift Pillow's pixel limit, which real photos pass."""
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS + 1)
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """Parse the header, check the limit, and turn any decoder's complaint into an ImageError."""
    too_large = f"the header claims more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    try:
        with Image.open(file, formats=_pillow_formats()) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ImageError(too_large)
            yield image
    except (ImageError, MemoryError):  # a machine short of memory is not the image's fault
        raise
    except Image.DecompressionBombError:
        raise ImageError(too_large) from None
    except UnidentifiedImageError:
        file.seek(0)
        raise ImageError(_describe_non_image(file.read(256))) from None
    except Exception as error:  # decoders raise a dozen types
        cause = " ".join(str(error).split()) or type(error).__name__
        truncated = "truncated" in cause.lower()
        raise ImageError(_CUT_SHORT if truncated else f"the file is damaged: {cause}") from error


def _describe_non_image(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"<", b"{")):
        return "not an image: it holds text, such as an HTML, XML or JSON error page"
    if start.startswith(b"version https://git-lfs"):
        return "not an image: it is a Git LFS pointer"
    return "not an image in a supported format, or its header is damaged"


def _decode_plain_jpeg(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Pillow's pixels without its three copies, or None for a file that needs Pillow."""
    if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
        return None
    try:
        import simplejpeg
    except ImportError:
        return None
    try:
        # A file that lacks only its end marker is whole, and one that lacks pixels still fails.
        # A progressive one could have lost whole scans unnoticed, so it gets no such help.
        as_is = data[-2:] == _END_OF_JPEG or "progressive" in image.info
        ended = data if as_is else bytes(data) + _END_OF_JPEG
        return simplejpeg.decode_jpeg(ended, fastdct=False, fastupsample=False, strict=True)
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise ImageError(_CUT_SHORT) from None
        return None  # stray bytes or odd subsampling, which viewers accept


def _to_eight_bits(image: Image.Image) -> np.ndarray:
    """Scale deep grey to 0-255. Pillow's own conversion clips it to white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        black, white = 0.0, 2.0**bits - 1
    elif image.format == "PPM" and image.mode == "I":
        black, white = 0.0, 65535.0
    else:  # 32-bit integers and floats state no white: take the first usual one that fits
        black, brightest = min(float(values.min()), 0.0), float(values.max())
        white = next((w for w in (1.0, 255.0, 65535.0) if brightest <= w and not black), brightest)
    return np.rint((values - black) * (255 / (white - black or 1))).astype(np.uint8)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation still to apply. A damaged tag counts as upright, as in viewers."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    with suppress(Exception):
        # The base method, since the PNG one decodes the whole file to look for late tags.
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if tag in range(1, 9):
            return int(tag)
    return 1


def _turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return pixels
    view = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    view = view[:, ::-1] if orientation in (2, 3, 6, 7) else view
    view = view[::-1] if orientation in (3, 4, 7, 8) else view
    upright = np.empty(view.shape, np.uint8)
    # Strips stay in cache and single channels make long inner loops; a plain copy has neither.
    for left in range(0, view.shape[1], 256):
        for channel in range(3):
            upright[:, left : left + 256, channel] = view[:, left : left + 256, channel]
    return upright
