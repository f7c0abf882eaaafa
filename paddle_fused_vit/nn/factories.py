"""Fused models by name: load, a Fused_* factory for each PaddleClas ViT, and their registration."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle import Tensor, float32, nn
from wrapt import register_post_import_hook

from .. import sources
from ..files import user_path
from ..model import families
from ..model.arrays import Weights, checksum
from ..model.head import HeadLayer
from ..model.positions import at_any_size
from ..model.precision import check_precision, pop_precision
from ..model.spec import ViTSpec
from ..sources.imagenet import with_imagenet_labels
from ..sources.overrides import Overrides
from ..sources.paddleclas import pdparams, published
from ..sources.paddleclas.pretrained import read as read_pretrained
from . import graphs, heads, parameters
from .custom_ops import cast
from .devices import on_own_device
from .layer import FusedVisionTransformer


def load(
    source: Any,
    arch: sources.Arch = None,
    precision: str = "auto",
    img_size: int | tuple[int, int] | None = None,
    prefix: str | None = None,
    *,
    dynamic_img_size: bool = False,
) -> FusedVisionTransformer:
    """A fused model in eval mode, from a checkpoint, an exported folder, a model name, or a hub id or folder."""
    check_precision(precision)
    spec, weights = sources.read(source, arch, img_size, prefix, Overrides(tensors_only=True))
    spec = at_any_size(spec) if dynamic_img_size else spec
    model = FusedVisionTransformer.from_spec(spec, parameters.create(spec, weights), precision)
    model.eval()
    return model


class FusedAestheticPredictor(nn.Layer):
    """CLIP's class token, scored. It has the state-dict keys of PaddleClas's wrapper."""

    def __init__(self, spec: ViTSpec, parts: Mapping[str, Tensor], precision: str) -> None:
        super().__init__()
        unused_head = HeadLayer("linear", "head.fc_head", spec.embed_dim, 1000)
        parts = {**parts, **parameters.create_fresh(unused_head.weight_shapes())}
        self.model = FusedVisionTransformer.from_spec(replace(spec, head=(unused_head,), neck=()), parts, precision)
        self._scorer = heads.add_layers(self, spec.neck, parts)

    def forward(self, x: Tensor) -> Tensor:
        return on_own_device(self.model, self._forward, x)

    def _forward(self, x: Tensor) -> Tensor:
        y = cast(self.model.forward_features(x), float32)
        for name in self._scorer:
            y = getattr(self, name)(y)
        return cast(y, x.dtype)


def _find_pretrained(name: str, pretrained: Any, use_ssld: bool) -> Path:
    if pretrained is True:
        return published.download(name, use_ssld)
    if not isinstance(pretrained, str | os.PathLike):
        raise TypeError(f"pretrained must be True, False, a path or a URL, but got {pretrained!r}.")
    if str(pretrained).startswith(("http://", "https://")):
        return published.fetch(str(pretrained))
    return pdparams.find(user_path(pretrained))


def _factory(name: str) -> Callable[..., nn.Layer]:
    def build(pretrained: bool | str | os.PathLike[str] = False, use_ssld: bool = False, **kwargs: Any) -> nn.Layer:
        precision = pop_precision(kwargs)
        dynamic_img_size = kwargs.pop("dynamic_img_size", False)
        spec = families.spec_of(name, **kwargs)
        spec = at_any_size(spec) if dynamic_img_size else spec
        weights: Weights = {}
        fresh: list[str] = []
        if pretrained is not False and pretrained is not None:
            weights, fresh = read_pretrained(_find_pretrained(name, pretrained, use_ssld), spec, name, kwargs)
        # Only of the published weights does the name say how they were trained.
        spec = with_imagenet_labels(spec) if pretrained is True and not fresh else spec.computation
        parts = parameters.create(spec, weights)
        spec = replace(spec, untrained=tuple((key, checksum(cast(parts[key], float32).numpy())) for key in fresh))
        if name == families.AESTHETIC:
            return FusedAestheticPredictor(spec, parts, precision)
        return FusedVisionTransformer.from_spec(spec, parts, precision)

    build.__name__ = build.__qualname__ = f"Fused_{name}"
    build.__doc__ = (
        f"PaddleClas's {name} on the fused kernels. Takes its arguments, `precision` and `dynamic_img_size`."
    )
    return build


FACTORIES = {f"Fused_{name}": _factory(name) for name in families.ZOO}
globals().update(FACTORIES)


def register() -> None:
    """Registers the ops, which saved static models need, and the Fused_* names for PaddleClas's configs."""
    graphs.install()
    # A clone, then the wheel. Importing either takes seconds, so this waits until the user does.
    for registry in ("ppcls.arch", "paddleclas.ppcls.arch"):
        register_post_import_hook(lambda module: vars(module).update(FACTORIES), registry)
