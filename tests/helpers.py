"""Real PaddleClas models, small and with every parameter randomised."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
import paddle

from paddle_fused_vit.model.random_weights import random_arrays
from paddle_fused_vit.native import core

SMALL = {
    "img_size": 32,
    "patch_size": 8,
    "embed_dim": 48,
    "depth": 2,
    "num_heads": 3,
    "class_num": 10,
    "qkv_bias": True,
}
ZOO_FILES = ("vision_transformer", "distilled_vision_transformer", "foundation_vit", "cae")
CAE_OPTIONS = {
    "enable_linear_eval": False,
    "model_key": "model|module|state_dict",
    "model_ema": None,
    "init_values": 0.1,
}


def zoo_module(name):
    return import_module(f"paddleclas.ppcls.arch.backbone.model_zoo.{name}")


@contextmanager
def forced_arguments(**forced):
    """Stock's factories fix their sizes. Meanwhile, every ViT is built with these."""
    with ExitStack() as patches:
        for module in map(zoo_module, ZOO_FILES):
            for root in {module.VisionTransformer, getattr(module, "DistilledVisionTransformer", None)} - {None}:

                def build(self, *arguments, stock=root.__init__, **options):
                    stock(self, *arguments, **options | forced)

                patches.enter_context(patch.object(root, "__init__", build))
        yield


def randomize(model, seed=0):
    parameters = {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    for name, array in random_arrays({name: tuple(tensor.shape) for name, tensor in parameters.items()}, seed).items():
        parameters[name].set_value(array)
    model.eval()
    return model


def small_vit(seed=0, **options):
    return randomize(zoo_module("vision_transformer").VisionTransformer(**SMALL | options), seed)


def small_foundation(name="CLIP_vit_base_patch32_224", **options):
    return randomize(zoo_module("foundation_vit").VisionTransformer(name, **SMALL | options))


def small_cae(**options):
    norm = partial(paddle.nn.LayerNorm, epsilon=1e-6)
    return randomize(zoo_module("cae").VisionTransformer(**SMALL | {"init_values": 0.1, "norm_layer": norm} | options))


def images(batch=3, size=32, seed=1):
    height, width = np.broadcast_to(size, 2)
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal((batch, 3, height, width), np.float32))


def as_array(value):
    if isinstance(value, tuple):
        return np.stack([as_array(part) for part in value], 1)
    return value.astype("float32").numpy() if isinstance(value, paddle.Tensor) else value


def assert_same(actual, expected, rtol=0, atol=None):
    """By default, within the bound of what `auto` is here."""
    atol = {"fp32": 1e-4, "bf16x3": 5e-4}[core.choose("auto")[0]] if atol is None else atol
    actual, expected = as_array(actual), as_array(expected)
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def python(code, *arguments, check=True, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=os.environ | environment, capture_output=True, text=True
    )
    assert not check or result.returncode == 0, result.stderr
    return result
