"""One picture gives one answer, however it is stored and passed."""

import io
import mmap
import os
import struct
import tarfile
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import python
from PIL import Image
from samples import CAT, PHOTOS, TIMM_TINY, photo, small
from test_images import encoded

import paddle_fused_vit as pfv
from paddle_fused_vit.model.arrays import relative_error
from paddle_fused_vit.predict import decode_pool
from paddle_fused_vit.predict.images import UnreadableImageError


@pytest.fixture(scope="module")
def predictor():
    return pfv.Predictor(small())


def routes(data, folder):
    (path := folder / "picture").write_bytes(data)
    at_its_end = io.BytesIO(data)
    at_its_end.read()
    return [path, data, memoryview(data), at_its_end, path.open("rb"), Image.open(path)]


def assert_all_give(predictor, images, plain):
    for row in predictor.embed(images):
        np.testing.assert_allclose(row, predictor.embed(plain)[0], atol=1e-5)


@pytest.mark.parametrize("size", [(4000, 3000), (9000, 900)])
def test_a_large_jpeg_against_timms_own_transform_and_model(tmp_path, size):
    import timm

    grain = np.random.default_rng(0).normal(0, 25, (*size[::-1], 1))
    data = encoded(Image.fromarray((np.asarray(photo().resize(size)) + grain).clip(0, 255).astype(np.uint8)), "JPEG")
    model = timm.create_model(f"hf_hub:{TIMM_TINY}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.open(io.BytesIO(data)))[None])[0].detach().numpy()
    for row in pfv.Predictor(TIMM_TINY).embed([*routes(data, tmp_path), np.asarray(Image.open(io.BytesIO(data)))]):
        assert relative_error(row, expected) < 5e-3


def grey_tiff(values, bits, white_is_zero=False):
    """One strip, not compressed. Pillow writes neither of these kinds."""
    if bits == 12:
        first, second = values.ravel()[::2], values.ravel()[1::2]
        strip = np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], 1).astype(np.uint8).tobytes()
    else:
        strip = values.astype("<u2").tobytes()
    height, width = values.shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 8, 278: height}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(strip)}).items()]
    return struct.pack("<2sHI", b"II", 42, 8 + len(strip)) + strip + struct.pack("<H", 8) + b"".join(entries) + bytes(4)


DEEP = {
    "12-bit TIFF": lambda levels: grey_tiff(np.rint(levels * (4095 / 255)).astype(int), 12),
    "TIFF where white is zero": lambda levels: grey_tiff(65535 - levels * 257, 16, white_is_zero=True),
    "16-bit PGM": lambda levels: b"P5 64 48 65535 " + (levels * 257).astype(">u2").tobytes(),
    "10-bit PGM": lambda levels: b"P5 64 48 1023 " + np.rint(levels * (1023 / 255)).astype(">u2").tobytes(),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_greys(predictor, tmp_path, kind):
    plain = photo().convert("L").resize((64, 48))
    assert_all_give(predictor, routes(DEEP[kind](np.asarray(plain).astype(int)), tmp_path), plain)


def test_a_transparent_grey_in_16_bits(predictor, tmp_path):
    levels = np.asarray(photo().convert("L")) // 32 * 32
    data = encoded(Image.fromarray(levels.astype(np.uint16) * 257), "PNG", transparency=96 * 257)
    assert_all_give(predictor, routes(data, tmp_path), np.where(levels == 96, np.uint8(255), levels))


def test_other_kinds_of_open_file(predictor, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(os.path.realpath(CAT))
    with tarfile.open(tmp_path / "a.tar", "r|") as stream, open(CAT, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert_all_give(predictor, [stream.extractfile(stream.next()), mapped, mapped], CAT)
    with pytest.raises(UnreadableImageError, match="pass its tobytes"):
        predictor.embed(np.fromfile(CAT, np.uint8)[:, None])


def test_many_huge_pictures_take_the_memory_of_one(tmp_path):
    Image.new("RGBA", (9000, 9000)).save(tmp_path / "huge.png", compress_level=1)
    code = """
import re, sys, paddle_fused_vit as pfv
pfv.Predictor(sys.argv[1], threads=16).embed([sys.argv[2]] * 8)
print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
"""
    two_copies = 2 * 4 * 9000 * 9000
    assert 1024 * int(python(code, TIMM_TINY, tmp_path / "huge.png").stdout) < 1.5 * two_copies


def exif(*entries):
    """Each is a tag, a type, a count and four bytes."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4)


TURNED = (0x0112, 3, 1, b"\6")
EXIF_BLOCKS = {
    "text for a resolution": exif(TURNED, (0x011A, 2, 4, b"72x")),
    "a number for the camera's make": exif((0x010F, 11, 1, struct.pack("<f", 1.5)), TURNED),
    "a pointer past the end": exif(TURNED, (0x8769, 4, 1, b"\xff\xff\xff")),
    "junk": b"Exif\0\0junk, and no TIFF header",
    "cut short": b"Exif\0\0II*\0\x08",
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("block", EXIF_BLOCKS)
def test_faulty_exif_reads_as_in_opencv(predictor, tmp_path, block, kind):
    data = encoded(photo(), kind, exif=EXIF_BLOCKS[block])
    plain = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    assert_all_give(predictor, routes(data, tmp_path), plain)


def test_each_item_of_a_list_keeps_its_row(predictor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~photo.jpg").write_bytes(Path(CAT).read_bytes())
    os.mkfifo("pipe.jpg")
    with open(CAT) as as_text:
        errors, images = [], ["~photo.jpg", "", "pipe.jpg", as_text, "~nobody.jpg", io.BytesIO(b"\n" * 9)]
        rows = predictor.embed(images, on_error=errors.append)
    assert np.isnan(rows[:, 0]).tolist() == [False, *[True] * 5]
    reasons = ["path is empty", "pipe.jpg: it is a pipe", "Open it with 'rb'", "No such file", "no picture"]
    assert all(reason in str(error) for reason, error in zip(reasons, errors, strict=True))
    assert [result["filename"] for result in predictor.predict(list(pfv.find_images(".")), on_error=id)] == [
        "~photo.jpg"
    ]


def test_an_open_file_is_one_picture_and_may_be_closed_at_once(predictor):
    def opened():
        for path in PHOTOS:
            with open(path, "rb") as file:
                yield file

    assert predictor.predict(opened()) == predictor.predict(PHOTOS)
    assert len(predictor.embed(io.BytesIO(Path(CAT).read_bytes()))) == 1


def test_a_pipe_that_someone_writes_to(predictor):
    reader, writer = os.pipe()

    def write():
        with open(writer, "wb") as file:
            file.write(Path(CAT).read_bytes())

    threading.Thread(target=write).start()
    assert_all_give(predictor, f"/dev/fd/{reader}", CAT)


@pytest.mark.parametrize("form", [lambda image: encoded(image, "PNG"), lambda image: image, np.asarray])
@pytest.mark.parametrize(("budget", "at_once"), [(5_000, 1), (25_000, 2)])
def test_the_pixels_in_memory_are_bounded(monkeypatch, form, budget, at_once):
    busy, counts, to_tensor = [], [], decode_pool.to_tensor

    def counting(*arguments):
        busy.append(1)
        counts.append(len(busy))
        time.sleep(0.01)
        busy.pop()
        return to_tensor(*arguments)

    monkeypatch.setattr(decode_pool, "_MOST_PIXELS", budget)
    monkeypatch.setattr(decode_pool, "to_tensor", counting)
    predictor, image = pfv.Predictor(small(), threads=8), form(Image.new("RGBA", (100, 100)))
    with pytest.raises(UnreadableImageError):
        predictor.embed([*[image] * 12, Image.new("F", (200, 200))])
    assert len(counts) >= 8 and max(counts) <= at_once
