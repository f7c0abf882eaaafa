"""What is timed: a model, its weights and an input, which each engine's process builds for itself."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .. import sources
from ..model import families
from ..model.arrays import Array
from ..model.random_weights import random_weights
from ..model.spec import ViT
from ..predict.dataset import Sample, read_samples
from ..predict.finding import find_images
from ..predict.images import prepare
from ..sources.overrides import Overrides
from .stock import build_stock

DEFAULT_MODEL = "ViT_base_patch16_224"
MOST_PICTURES = 1000


@dataclass(frozen=True)
class Case:
    model: str | None = None
    weights: str | None = None  # None: random
    batch: int = 1
    threads: int = 1
    device: str = "cpu"
    isa: str | None = None  # caps our kernels, and the peers that allow it
    images: str | None = None
    root: str | None = None  # of the paths in a list of images

    @property
    def _name(self) -> str | None:
        """`model`, unless that is a config."""
        return self.model if self.model and self.model.removeprefix("Fused_") in families.ZOO else None

    def vit(self) -> ViT:
        if self.weights is None:
            name = self.model or DEFAULT_MODEL
            spec = families.spec_of(name, **self.options(name))
            return ViT(spec, random_weights(spec))
        # For hub weights, a name only picks the stock model to run beside them.
        arch = None if self._name and sources.is_hub(self.weights) else self.model
        return sources.read_for_pictures(self.weights, arch, None, None, Overrides(tensors_only=not self.images))

    @staticmethod
    def options(name: str) -> dict[str, Any]:
        """Stock fails with the defaults of these two."""
        return {"return_embed": True, "return_mean_embed": True} if name.startswith(("MAE_vit_huge", "EVA")) else {}

    def inputs(self, vit: ViT) -> Array:
        shape = (self.batch, vit.spec.in_chans, *vit.spec.img_size)
        if self.images is None:
            return np.random.default_rng(0).standard_normal(shape, np.float32)
        return np.resize(np.stack([self.picture(vit, path) for path in self.pictures()[: self.batch]]), shape)

    def samples(self) -> list[Sample]:
        """With their classes, if `images` is a list."""
        is_list = self.images and Path(self.images).suffix.lower() in (".txt", ".csv", ".tsv")
        root = Path(self.root) if self.root else None
        return read_samples(Path(self.images), root)[:MOST_PICTURES] if self.images and is_list else []

    def pictures(self) -> list[str]:
        found = [sample.path for sample in self.samples()] or find_images(self.images or [])
        return list(islice(found, MOST_PICTURES))

    @staticmethod
    def picture(vit: ViT, path: str) -> Array:
        if vit.spec.preprocessing is None:
            raise ValueError("These weights don't say how their pictures were prepared. Pass their config as --model.")
        return prepare(path, vit.spec.preprocessing)

    def stock(self, vit: ViT) -> Any:
        return build_stock(vit, self._name)
