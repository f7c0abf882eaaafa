"""What surrounds the network: how a picture becomes its input, and its output an answer."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ..choices import check_choice
from .arrays import Array

ACTIVATIONS = ("softmax", "sigmoid", "none")


def pair(size: int | tuple[int, int] | list[int]) -> tuple[int, int]:
    """(height, width) from one number or two."""
    sides = np.atleast_1d(size)
    if sides.dtype.kind not in "iu" or sides.shape not in ((1,), (2,)):
        raise ValueError(f"An image size is one integer or (height, width), but got {size!r}.")
    return int(sides[0]), int(sides[-1])


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(map(float, np.atleast_1d(values)))


@dataclass(frozen=True)
class Preprocessing:
    """From a photograph to the model's input: resize, centre crop, scale to 0..1, normalise."""

    resize: int | tuple[int, int]  # the short side, or (height, width)
    crop: tuple[int, int]
    mean: tuple[float, ...]  # in the order of the model's channels
    std: tuple[float, ...]
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    antialias: bool = True  # as Pillow does; OpenCV does not
    # The long side is rounded and the crop's offset cut down, as in PaddleClas; or as another library does.
    rounding: Literal["paddleclas", "transformers", "timm"] = "paddleclas"
    keep_ratio: bool = False  # the picture covers a resize of (height, width), and is not squeezed into it
    channel_order: Literal["rgb", "bgr"] = "rgb"
    origin: str = field(default="the arguments", compare=False)  # what stated it

    def __post_init__(self) -> None:
        resize = self.resize if isinstance(self.resize, int) else pair(self.resize)
        mean, std = _floats(self.mean), _floats(self.std)
        for name, value in {"resize": resize, "crop": pair(self.crop), "mean": mean, "std": std}.items():
            object.__setattr__(self, name, value)
        if not all(0 < crop <= side <= 1 << 16 for crop, side in zip(self.crop, pair(resize), strict=True)):
            raise ValueError(f"resize must be at least the crop {self.crop}, but is {resize}.")
        if len(mean) not in (1, 3) or len(std) != len(mean) or not (np.isfinite(mean + std).all() and min(std) > 0):
            raise ValueError(
                f"mean and std need a number for each channel, with std above 0, but are {mean} and {std}."
            )
        if max(mean + std) > 10:
            raise ValueError(f"mean and std are for pixels from 0 to 1, but are {mean} and {std}. Divide them by 255.")
        check_choice("interpolation", self.interpolation, ("bilinear", "bicubic"))
        check_choice("rounding", self.rounding, ("paddleclas", "transformers", "timm"))
        check_choice("channel_order", self.channel_order, ("rgb", "bgr"))

    def at(self, size: tuple[int, int]) -> "Preprocessing":
        """For a model of another input size. It crops the same share, and squeezes only if this does."""
        if size == self.crop:
            return self
        old_crop = (min(self.crop),) * 2 if isinstance(self.resize, int) else self.crop
        height, width = (
            round(side * new / old) for side, new, old in zip(pair(self.resize), size, old_crop, strict=True)
        )
        keeps_ratio = self.keep_ratio or isinstance(self.resize, int)
        if keeps_ratio and height == width:
            return replace(self, resize=height, crop=size, keep_ratio=False)
        return replace(self, resize=(height, width), crop=size, keep_ratio=keeps_ratio)

    def __str__(self) -> str:
        if isinstance(self.resize, int):
            resize = f"short side to {self.resize}"
        else:
            resize = "{} {}x{}".format("resize to cover" if self.keep_ratio else "squeeze to", *self.resize)
        squeezed_only = self.resize == self.crop and not self.keep_ratio
        crop = "no crop" if squeezed_only else "centre crop {}x{}".format(*self.crop)
        library = "Pillow" if self.antialias else "OpenCV"
        channels = self.channel_order.upper() if len(self.mean) == 3 else "grey"
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"{resize} ({library} {self.interpolation}), {crop}, {channels}, mean {mean}, std {std}"


def per_channel(values: Any, channels: int) -> tuple[float, ...]:
    """A mean or std. One that is the same for every channel fits any number of them."""
    values = _floats(values)
    return values[:1] * channels if len(set(values)) == 1 else values


@dataclass(frozen=True)
class Postprocessing:
    """From logits to the classes that are reported, or from features to a vector."""

    activation: Literal["softmax", "sigmoid", "none"] = "none"
    threshold: tuple[float, ...] | None = None  # one, or one for each class: those that reach it are reported
    topk: int | None = None
    normalize: bool = False  # features get unit length

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        if self.threshold is not None:
            object.__setattr__(self, "threshold", threshold := _floats(self.threshold))
            if not (threshold and np.isfinite(threshold).all()):
                raise ValueError(f"threshold must be a number, or one for each class, but is {threshold}.")
        if self.topk is not None and not (isinstance(self.topk, int) and self.topk > 0):
            raise ValueError(f"topk must be at least 1, but is {self.topk!r}.")

    def most_classes(self, class_num: int) -> int:
        """That are reported for one picture."""
        return min(class_num, self.topk or (class_num if self.threshold else 5))

    def __str__(self) -> str:
        scores = "raw values" if self.activation == "none" else self.activation
        if self.threshold is None:
            return scores
        return f"{scores}, " + (f"from {self.threshold[0]:g} up" if len(self.threshold) == 1 else "a threshold each")


class Processing(NamedTuple):
    """None, or no labels, where nothing states it."""

    preprocessing: Preprocessing | None = None
    postprocessing: Postprocessing | None = None
    labels: tuple[str, ...] = ()

    def __str__(self) -> str:
        before, after = self.preprocessing, self.postprocessing
        line = f"Preprocessing: {before}; from {before.origin}." if before else "Preprocessing: none is stated."
        if after is None:
            return line
        return f"{line} Vectors: unit length." if after.normalize else f"{line} Scores: {after}."


def to_scores(logits: Array, activation: str) -> Array:
    """`activation` is one of ACTIVATIONS."""
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if activation == "none":
        return logits
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
