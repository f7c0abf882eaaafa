"""Models and photographs that need no Paddle."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import skimage
from PIL import Image

from paddle_fused_vit.model import families
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.spec import ViT

VIT_BASE = "google/vit-base-patch16-224"
DINO = "facebook/dinov2-small"
TIMM_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
FIXTURES = Path(__file__).parent / "fixtures"
PHOTOS = [str(Path(skimage.data_dir, name)) for name in ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg")]
CAT = PHOTOS[0]
SMALL_SIZES = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3}


def small(name="DeiT_tiny_patch16_224", **options):
    spec = families.spec_of(name, **SMALL_SIZES | {"class_num": 10} | options)
    spec = replace(spec, labels=tuple(f"class {index}" for index in range(spec.class_num if spec.classifies else 0)))
    return ViT(spec, random_weights(spec))


def noise(batch, size=(32, 32)):
    return np.random.default_rng(batch).standard_normal((batch, 3, *size), np.float32)


def photo(path=CAT):
    return Image.open(path).convert("RGB")


def damaged(data, chance):
    """Cut short, or with a few bytes changed, mostly near the two ends where the structure is."""
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.choice([1, -1]) * chance.randrange(min(len(data), chance.choice([200, 2000, 10**9]))) % len(data)
        data[at : at + chance.randrange(3)] = chance.choice(
            [chance.randbytes(chance.randrange(3)), bytes([chance.choice(data)])]
        )
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)


def code_blocks(name, language):
    """Of one of the project's documents."""
    return re.findall(rf"```{language}\n(.*?)```", (Path(__file__).parents[1] / name).read_text(), re.S)
