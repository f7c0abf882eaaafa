"""From whatever holds a ViT to its spec and weights. Only a Paddle layer or an exported model needs Paddle."""

import os
import re
from dataclasses import replace
from typing import Any

from ..files import user_path
from ..model import families
from ..model.positions import at_picture_size, resized
from ..model.processing import pair
from ..model.spec import ViT
from .hub import download, folder
from .imagenet import with_imagenet_labels
from .overrides import NO_OVERRIDES, Overrides
from .paddleclas import checkpoint, exported, pdparams, published
from .paddleclas.config import Arch, Config

__all__ = ["Arch", "is_hub", "is_name", "read", "read_for_pictures"]

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>[\w./-]+))?", re.ASCII)
_MODEL_FILE = re.compile(r"\.(pd\w+|json|ya?ml|safetensors|onnx)$")


def read(
    source: Any,
    arch: Arch = None,
    img_size: int | tuple[int, int] | None = None,
    prefix: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> ViT:
    """`source` is a layer, a checkpoint, an exported folder, a PaddleClas model name, or a hub id or folder.

    `overrides` is not applied here. It only spares the reading of what it replaces.
    """
    config, size = Config.from_arch(arch), None if img_size is None else pair(img_size)
    if isinstance(source, ViT):
        vit = source
    elif hasattr(source, "named_sublayers"):
        from .paddleclas import wrappers

        vit = wrappers.read(source, config, prefix, overrides)
    elif isinstance(source, str | os.PathLike):
        vit = _read_named(os.fspath(source), config, size, prefix, overrides)
    else:
        raise TypeError(
            f"A model is a Paddle layer, a path, a model name or a hub id, but got {type(source).__name__}."
        )
    return vit if size is None else resized(vit, size)


def read_for_pictures(
    source: Any, arch: Arch, img_size: int | tuple[int, int] | None, prefix: str | None, overrides: Overrides
) -> ViT:
    """At the size that its pictures get, and with the overrides applied."""
    spec, weights = at_picture_size(read(source, arch, img_size, prefix, overrides))
    return ViT(spec.with_processing(overrides.apply(spec.processing, spec.input_shape, spec.logits)), weights)


def is_name(source: str) -> bool:
    """A model name or hub id, which means the same in any folder and on any machine."""
    path = user_path(source)
    return not pdparams.exists(path) and not exported.find(path)


def is_hub(source: str) -> bool:
    path = user_path(source)
    if not is_name(source):
        return folder.is_hub_path(path) and not exported.find(path)
    if not (hub_id := _HUB_ID.fullmatch(source)) or _MODEL_FILE.search(source):
        return False
    # In a folder of Paddle's files it is a mistyped path, which must not fetch a stranger's model.
    beside_models = any(any(path.parent.glob(pattern)) for pattern in ("*.pd*params", "*/*.pd*params"))
    return bool(hub_id["revision"]) or not beside_models


def _read_hub(source: str, config: Config | None, size: tuple[int, int] | None, overrides: Overrides) -> ViT:
    """A config gives only the preprocessing, to a folder that has none that we can read."""
    path = user_path(source)
    if is_name(source) and (hub_id := _HUB_ID.fullmatch(source)):
        path = download.fetch(**hub_id.groupdict())
    if config is None:
        return folder.read(path, source, size, overrides)
    spec, weights = folder.read(path, source, size, Overrides(tensors_only=True))
    if spec.preprocessing:
        raise ValueError(f"{source} states its own layers and preprocessing, so it takes no arch.")
    return ViT(replace(spec, preprocessing=config.preprocessing_for(spec.img_size, overrides)), weights)


def _read_named(
    source: str, config: Config | None, size: tuple[int, int] | None, prefix: str | None, overrides: Overrides
) -> ViT:
    path = user_path(source)
    if graph := exported.find(path):
        if prefix is not None:
            raise ValueError(f"{source} is one exported model, so it takes no prefix.")
        return exported.read(graph, config, size, overrides)
    if is_hub(source):
        if prefix is not None:
            raise ValueError(f"{source} describes itself in config.json, so it takes no prefix.")
        return _read_hub(source, config, size, overrides)
    if is_name(source) and source.removeprefix("Fused_") in families.ZOO:
        config = config or Config.of_name(source)
        weights = published.download(source, config.architecture(prefix).use_ssld)
        vit = checkpoint.read(weights, config, prefix, overrides)
        return vit._replace(spec=with_imagenet_labels(vit.spec))
    if is_name(source) and re.fullmatch(r"\w+", source):
        raise FileNotFoundError(
            f"There is no file {source}, and PaddleClas has no such ViT. {families.suggest(source)}"
        )
    path = pdparams.find(path)
    return checkpoint.read(path, Config.for_checkpoint(path, config), prefix, overrides)
