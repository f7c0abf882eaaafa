"""From whatever holds a ViT to its spec and weights. Only a Paddle layer needs Paddle."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import zoo
from ..resample import resized
from ..spec import ViT
from . import checkpoint, hub, pdparams, published
from .checkpoint import Arch

__all__ = ["Arch", "is_hub", "is_name", "read"]


def read(
    source: Any, arch: Arch = None, img_size: int | tuple[int, int] | None = None, prefix: str | None = None
) -> ViT:
    """`source` is a layer, a .pdparams file or its folder, a PaddleClas model name, or a hub id or folder."""
    if isinstance(source, ViT):
        vit = source
    elif hasattr(source, "named_sublayers"):
        from . import wrappers

        vit = wrappers.read(source, prefix)
        if arch is not None:  # the layer says what is computed, but not how its pictures were prepared
            name, arguments = checkpoint.split_arch(arch)
            settings = zoo.spec_of(name, **arguments | {"img_size": vit.spec.img_size}).preprocessing
            vit = vit._replace(spec=replace(vit.spec, preprocessing=settings))
    elif isinstance(source, str | os.PathLike):
        vit = _read_named(os.fspath(source), arch, prefix)
    else:
        raise TypeError(
            f"A model is a Paddle layer, a path, a model name or a hub id, but got {type(source).__name__}."
        )
    return vit if img_size is None else resized(vit, img_size)


def is_hub(source: str) -> bool:
    """A mistyped path in a folder that exists is not taken for a hub id."""
    path = Path(source).expanduser()
    if path.exists():
        return path.suffix == ".safetensors" or path.name == "config.json" or (path / "config.json").exists()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not path.parent.exists() and ".pd" not in path.suffix


def is_name(source: str) -> bool:
    """A model name or hub id, which means the same in any folder and on any machine."""
    return not pdparams.exists(Path(source).expanduser())


def _read_named(source: str, arch: Arch, prefix: str | None) -> ViT:
    path = Path(source).expanduser()
    if source.removeprefix("Fused_") in zoo.ZOO and not pdparams.exists(path):
        vit = checkpoint.read(published.download(source), arch or source, prefix)
        return vit._replace(spec=published.with_imagenet_labels(vit.spec))
    if is_hub(source):
        if arch is not None or prefix is not None:
            raise ValueError(f"{source} describes itself in config.json, so it takes no arch or prefix.")
        return hub.read(path if path.is_dir() else path.parent if path.exists() else hub.download(source))
    if re.fullmatch(r"\w+", source) and not pdparams.exists(path):
        raise FileNotFoundError(f"There is no file {source}, and PaddleClas has no such ViT. {zoo.suggest(source)}")
    return checkpoint.read(pdparams.find(path), arch, prefix)
