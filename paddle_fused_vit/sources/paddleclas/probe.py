"""Checks a reading of a stock ViT: each of its parts must give what the reference gives."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import paddle

from ...model import reference
from ...model.arrays import Array, Weights, relative_error
from ...model.spec import ViTSpec
from ...model.vit_programs import stem_program
from .parts import refuse

TOLERANCE = 1e-4  # relative L2; two float32 runs of one part differ by about 1e-6


def to_array(tensor: paddle.Tensor) -> Array:
    return (tensor.astype("float32") if tensor.is_floating_point() else tensor).numpy()


class _Arrays(Mapping[str, Array]):
    """A layer's weights, copied out one at a time."""

    def __init__(self, layer: paddle.nn.Layer) -> None:
        self._tensors = layer.state_dict()

    def __getitem__(self, name: str) -> Array:
        return to_array(self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@contextmanager
def plain_twin(layer: paddle.nn.Layer) -> Iterator[paddle.nn.Layer]:
    """A copy to run on the CPU in float32 and eval mode, whatever the layer's own are."""
    device, twin = paddle.get_device(), copy.deepcopy(layer).to("cpu").float()
    twin.eval()
    paddle.set_device("cpu")
    try:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            yield twin
    finally:
        paddle.set_device(device)


def _run_stock(vit: paddle.nn.Layer, images: Array, whole: bool) -> tuple[list[Array], Array, Array | None]:
    """The input of each block and the output of the last; the features; and with `whole`, the output."""
    streams: list[Array] = []
    features: list[Any] = []
    for block in {id(block): block for block in vit.blocks}.values():
        block.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0].numpy()))
    ends: list[Array] = []
    vit.blocks[len(vit.blocks) - 1].register_forward_post_hook(lambda _, __, out: ends.append(out.numpy()))
    forward_features = vit.forward_features

    def record(*arguments: Any) -> Any:
        features.append(forward_features(*arguments))
        return features[-1]

    vit.forward_features = record
    result = (vit if whole else record)(paddle.to_tensor(images))
    pooled = paddle.stack(features[0], 1) if isinstance(features[0], tuple) else features[0]
    return streams + ends[-1:], pooled.numpy(), result.numpy() if whole else None


def check(vit: paddle.nn.Layer, spec: ViTSpec, at: str) -> None:
    images = np.random.default_rng(0).standard_normal((1, spec.in_chans, *spec.img_size), np.float32)
    whole = all(head_layer.op != "custom" for head_layer in spec.head_layers)
    try:
        with plain_twin(vit) as twin:
            streams, features, output = _run_stock(twin, images, whole)
    except Exception as error:
        refuse(at, f"it fails by itself on an image of its own size, with {type(error).__name__}: {error}")

    if len(streams) != spec.depth + 1:
        refuse(at + "blocks", "they don't each run once")
    weights = _Arrays(twin)
    tokens = reference.through(spec.final_norm_layers(), weights, streams[-1])
    parts = chain(
        encoder_parts(spec, weights, images, streams),
        [("forward_features", reference.features(spec, weights, tokens), features)],
        [] if output is None else [("forward", reference.output(spec, weights, tokens), output)],
    )
    for name, ours, stock in parts:
        if problem := difference(ours, stock):
            refuse(at + name, problem)


def encoder_parts(
    spec: ViTSpec, weights: Weights, images: Array, streams: list[Array]
) -> Iterator[tuple[str, Array, Array]]:
    """Each part's name, what the reference makes of the input that Paddle gave it, and what Paddle made of that."""
    yield "patch_embed", reference.through(stem_program(spec), weights, images), streams[0]
    for index in range(spec.depth):
        yield (
            f"blocks.{index}",
            reference.through(spec.block_layers(index), weights, streams[index]),
            streams[index + 1],
        )


def difference(ours: Array, theirs: Array, tolerance: float = TOLERANCE) -> str | None:
    if not np.isfinite(theirs).all():
        return "it gives NaN or infinity by itself"
    if not (error := relative_error(ours, theirs)) < tolerance:
        return f"it does not compute what the stock one does (relative error {error:.2g})"
    return None
