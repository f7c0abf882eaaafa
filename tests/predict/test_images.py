import io

import numpy as np
import pytest
from PIL import Image
from samples import CAT, PHOTOS, photo

from paddle_fused_vit.model import families
from paddle_fused_vit.model.processing import Preprocessing
from paddle_fused_vit.predict.finding import find_images
from paddle_fused_vit.predict.images import UnreadableImageError, prepare

DEIT, VIT = (families.spec_of(f"{family}_base_patch16_224").preprocessing for family in ("DeiT", "ViT"))
SHITU = Preprocessing((224, 224), (224, 224), **families.IMAGENET, interpolation="bicubic", antialias=False)


def grey_levels(actual, expected, settings):
    return np.abs(actual - expected) * 255 * np.array(settings.std)[:, None, None]


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("size", [None, (97, 131), (1500, 701), (2500, 3700)])
@pytest.mark.parametrize("settings", [VIT, DEIT, families.spec_of("DeiT_base_patch16_384").preprocessing, SHITU])
def test_matches_paddleclas_own_transforms(settings, size):
    from paddleclas.deploy.python import preprocess

    for path in PHOTOS:
        pixels = np.asarray(photo(path).resize(size) if size else photo(path))
        target = (
            {"resize_short": settings.resize} if isinstance(settings.resize, int) else {"size": list(settings.resize)}
        )
        expected = preprocess.ResizeImage(
            **target, interpolation=settings.interpolation, backend="pil" if settings.antialias else "cv2"
        )(pixels)
        expected = preprocess.CropImage(settings.crop[0])(expected)
        expected = preprocess.NormalizeImage(1 / 255, list(settings.mean), list(settings.std), order="")(expected)
        levels = grey_levels(prepare(pixels, settings), expected.transpose(2, 0, 1), settings)
        assert levels.max() < 1.01
        assert np.mean(levels > 0.01) <= (0 if settings.antialias else 0.01)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_of_a_large_photograph(orientation, kind):
    upright = photo().resize((2051, 1563) if kind == "JPEG" else (451, 300))
    turn = Image.Transpose
    undo = [
        None,
        turn.FLIP_LEFT_RIGHT,
        turn.ROTATE_180,
        turn.FLIP_TOP_BOTTOM,
        turn.TRANSPOSE,
        turn.ROTATE_90,
        turn.TRANSVERSE,
        turn.ROTATE_270,
    ][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(
        upright if undo is None else upright.transpose(undo),
        kind,
        exif=exif,
        **{"quality": 100, "subsampling": 0} if kind == "JPEG" else {},
    )
    for settings in (DEIT, VIT):
        assert grey_levels(prepare(data, settings), prepare(upright, settings), settings).mean() < 0.5


def sixteen_bit(image):
    return Image.fromarray(np.asarray(image).astype(np.uint16) * 257)


@pytest.mark.parametrize(
    ("mode", "change", "kind"),
    [
        ("RGB", lambda image: image, "BMP"),
        ("RGB", lambda image: image, "WEBP"),
        ("RGB", lambda image: image.convert("RGBA"), "PNG"),
        ("RGB", lambda image: image.convert("CMYK"), "TIFF"),
        ("P", lambda image: image, "GIF"),
        ("L", lambda image: image.convert("LA"), "PNG"),
        ("L", sixteen_bit, "PNG"),
        ("L", sixteen_bit, "TIFF"),
        ("L", sixteen_bit, "PPM"),
        ("1", lambda image: image, "PNG"),
    ],
)
def test_formats_give_what_the_plain_picture_gives(mode, change, kind):
    image = photo().convert(mode)
    np.testing.assert_array_equal(
        prepare(encoded(change(image), kind, lossless=True), DEIT), prepare(image.convert("RGB"), DEIT)
    )


def test_cmyk_jpeg_and_transparency():
    assert (
        grey_levels(
            prepare(encoded(photo().convert("CMYK"), "JPEG", quality=100), DEIT), prepare(CAT, DEIT), DEIT
        ).mean()
        < 0.5
    )
    hidden = photo()
    hidden.putalpha(0)
    np.testing.assert_array_equal(prepare(hidden, DEIT), prepare(Image.new("RGB", hidden.size, "white"), DEIT))


@pytest.mark.parametrize("size", [(1, 1), (1, 60000), (60000, 2)])
def test_extreme_shapes(size):
    for settings in (DEIT, VIT):
        np.testing.assert_allclose(
            prepare(Image.new("L", size, 90), settings), prepare(Image.new("L", (300, 300), 90), settings)
        )


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (b"", "no picture"),
        (encoded(photo(), "JPEG")[:3000], "truncated"),
        (b"P5 99999 99999 255 ", "exceeds limit"),
        ("nowhere.jpg", "nowhere.jpg: No such file"),
        (np.zeros((9, 9, 3), np.float32), "must be uint8 of .* but is float32"),
        (np.zeros((3, 9, 9), np.uint8), r"but is uint8 of \[3, 9, 9\]"),
        (Image.new("I", (9, 9), 200), "32 bits, whose range is unknown"),
    ],
    ids=range(7),
)
def test_unreadable(image, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        prepare(image, DEIT)


def test_folders(tmp_path):
    wanted = ["a.mpo", "a.pbm", "b/B.JPG", "b/深/猫 1.png", "z.webp"]
    for name in (*wanted, "Thumbs.db", "b/._B.JPG", "notes.txt", ".git/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [str(tmp_path / name) for name in wanted]
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="no pictures in"):
        list(find_images(tmp_path / "empty"))


def test_statistics_for_bytes_are_refused():
    with pytest.raises(ValueError, match="Divide them by 255"):
        Preprocessing(256, (224, 224), (123.7, 116.3, 103.5), (58.4, 57.1, 57.4))
