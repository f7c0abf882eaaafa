from dataclasses import replace
from importlib.resources import files

from ..model.spec import ViTSpec


def imagenet_labels() -> tuple[str, ...]:
    return tuple(files(__package__).joinpath("imagenet1k.txt").read_text("utf-8").splitlines())


def with_imagenet_labels(spec: ViTSpec) -> ViTSpec:
    """For weights whose publisher states that they were trained on ImageNet-1k."""
    return replace(spec, labels=imagenet_labels()) if spec.logits == 1000 and not spec.labels else spec
