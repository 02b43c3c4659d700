import io
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from model import decoding
from model.decoding import ImageError, decode_image, to_rgb_array, upright_size

ROWS, COLUMNS = np.mgrid[:40, :300]  # wider than one strip of the rotation
PICTURE = Image.fromarray(np.dstack([ROWS * 6, COLUMNS * 0.8, ROWS + COLUMNS / 2]).astype("uint8"))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (67, 93, 3), "uint8"))


def encode(image, kind, **options):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def distance(pixels, image):
    return np.abs(pixels.astype(int) - np.asarray(image.convert("RGB"))).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_comes_out_upright(kind, orientation):
    data = encode(PICTURE, kind, exif=oriented(orientation))
    tagged = PICTURE.copy()
    tagged.info["exif"] = oriented(orientation)
    upright = ImageOps.exif_transpose(tagged)

    pixels = decode_image(data)
    assert distance(pixels, upright) < 4
    assert pixels.flags.c_contiguous and pixels.flags.writeable
    assert upright_size(data) == upright_size(io.BytesIO(data)) == upright.size
    assert np.array_equal(pixels, to_rgb_array(Image.open(io.BytesIO(data))))


@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated File Read")
@pytest.mark.parametrize("exif", [oriented(0), oriented(99), b"Exif\0\0junk", oriented(6)[:18]])
def test_a_damaged_orientation_tag_counts_as_upright(exif):
    assert distance(decode_image(encode(PICTURE, "JPEG", exif=exif)), PICTURE) < 4


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}],
)
def test_jpeg_pixels_equal_pillows(mode, options):
    data = encode(NOISE.convert(mode), "JPEG", **options)
    assert np.array_equal(decode_image(data), by_pillow(data))


def test_jpegs_decode_without_the_fast_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    data = encode(NOISE, "JPEG", exif=oriented(6))
    assert np.array_equal(decode_image(data), by_pillow(data))


@pytest.mark.parametrize(
    "flaw",
    [
        lambda data: data[:-2],
        lambda data: data + b"a motion photo's video",
        lambda data: data[:-2] + bytes(40) + data[-2:],
        lambda data: data.replace(b"\xff\xc0", b"junk\xff\xc0", 1),
    ],
    ids=["no end marker", "trailer", "padding", "stray bytes"],
)
def test_jpeg_flaws_that_lose_no_pixel_are_accepted(flaw):
    data = encode(NOISE, "JPEG")
    assert np.array_equal(decode_image(flaw(data)), by_pillow(data))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind, mode",
    [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")]
    + [("TIFF", mode) for mode in ("CMYK", "YCbCr", "PA", "I", "F")]
    + [(kind, "RGB") for kind in ("BMP", "JPEG2000", "PPM", "QOI", "TGA", "MPO")]
    + [("GIF", "P"), ("WEBP", "RGBA"), ("JPEG", "CMYK")],
)
def test_every_mode_and_format_gives_the_rgb_picture(kind, mode):
    image = PICTURE.convert(mode)
    options = {"transparency": bytes(range(256))} if (kind, mode) == ("PNG", "P") else {}
    pixels = decode_image(encode(image, kind, **options))
    assert pixels.dtype == np.uint8 and pixels.shape == (40, 300, 3)
    assert distance(pixels, image) < 4


@pytest.mark.parametrize(
    "kind, dtype, white",
    [
        ("PNG", "<u2", 65535),
        ("TIFF", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("PPM", "<u2", 65535),
        ("TIFF", "int32", 65535),
        ("TIFF", "int32", 255 * 2**20),
        ("TIFF", "float32", 1),
    ],
)
def test_deep_grey_is_scaled_not_clipped(kind, dtype, white):
    grey = np.arange(256).reshape(16, 16)
    image = Image.fromarray((grey * white / 255).astype(dtype))
    assert np.array_equal(decode_image(encode(image, kind)), np.dstack([grey] * 3))


def test_floats_below_zero_or_not_finite_stay_in_range():
    image = Image.fromarray(np.array([[-10, 0, np.nan, 41]], "float32"))
    assert to_rgb_array(image)[0, :, 0].tolist() == [0, 50, 50, 255]


def test_an_animation_gives_its_first_frame():
    data = encode(PICTURE, "PNG", save_all=True, append_images=[ImageOps.invert(PICTURE)])
    assert distance(decode_image(data), PICTURE) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(1, 1), (20000, 10), (10, 20000)])
def test_extreme_shapes(kind, size):
    assert decode_image(encode(Image.new("RGB", size), kind)).shape == (size[1], size[0], 3)


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode(NOISE, "JPEG")[:2000], "truncated"),
        (encode(NOISE, "JPEG")[:2000] + b"\xff\xd9", "truncated"),  # Pillow fills this with grey
        (encode(NOISE, "JPEG", progressive=True)[:2000], "truncated"),
        (encode(NOISE, "JPEG", progressive=True).rpartition(b"\xff\xc4")[0], "truncated"),
        (encode(NOISE, "PNG")[:2000], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_their_cause(data, cause):
    with pytest.raises(ImageError, match=cause):
        decode_image(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
def test_a_file_cut_anywhere_is_refused(kind):
    data = encode(NOISE, kind)
    for length in np.random.default_rng(0).integers(1, len(data) - 20, 25):
        with pytest.raises(ImageError):
            decode_image(data[:length])


def png_claiming(width, height):
    data = encode(Image.new("RGB", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [23_000, 2**30])
def test_a_header_past_the_pixel_limit_is_refused(side):
    with pytest.raises(ImageError, match="limit of 500,000,000 pixels"):
        decode_image(png_claiming(side, side))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_phone_photo_is_within_the_limit():
    assert upright_size(png_claiming(16320, 12240)) == (16320, 12240)


def test_a_file_past_the_byte_limit_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_IMAGE_BYTES", 100)
    with pytest.raises(ImageError, match="over the limit of 100"):
        decode_image(encode(NOISE, "PNG"))


def test_threads_agree():
    files = [encode(NOISE.rotate(7 * i), kind) for i in range(20) for kind in ("JPEG", "PNG")]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(np.array_equal, pool.map(decode_image, files), map(by_pillow, files)))
