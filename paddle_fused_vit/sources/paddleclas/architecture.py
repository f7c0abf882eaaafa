"""A config's Arch section: which of its models is meant, that ViT's arguments, and what follows it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...model.head import HeadLayer

# They say how training starts or runs, and change no answer.
_NOT_ARGUMENTS = ("name", "pretrained", "use_ssld", "use_sync_bn", "use_ml_decoder")
# Heads that serve only the loss, with their tensors.
MARGIN_HEADS = {
    "ArcMargin": ("weight",),
    "CosMargin": ("weight",),
    "CircleMargin": ("weight",),
    "AdaMargin": ("kernel", "t", "batch_mean", "batch_std"),
}


@dataclass(frozen=True)
class Architecture:
    section: Mapping[str, Any]  # of the ViT itself
    rec_model: Mapping[str, Any] | None = None  # the section of the RecModel around it
    member: str = ""  # its name in a DistillationModel
    other_members: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return str(self.section["name"])

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self.section.items() if key not in _NOT_ARGUMENTS}

    @property
    def use_ssld(self) -> bool:
        return bool(self.section.get("use_ssld"))


def checked(section: Any, where: str = "arch") -> Mapping[str, Any]:
    if not isinstance(section, Mapping) or not isinstance(section.get("name"), str):
        raise ValueError(f"{where} needs a name, as in {{'name': 'ViT_base_patch16_224', ...}}, but is {section}.")
    return section


def names_in(section: Any) -> set[str]:
    """Of every model and layer that a section lists, without Fused_."""
    if isinstance(section, Mapping):
        own = {name.removeprefix("Fused_")} if isinstance(name := section.get("name"), str) else set()
        return own | names_in(list(section.values()))
    return set().union(*map(names_in, section)) if isinstance(section, list) else set()


def choose(section: Any, prefix: str | None, member: str | None = None) -> Architecture:
    """`prefix` picks a part, by the names in a state dict. `member` is the one that the config infers with."""
    section = checked(section)
    first, _, rest = (prefix or "").partition(".")
    if section["name"] == "DistillationModel":
        models = section.get("models")
        if not isinstance(models, list) or not all(isinstance(model, Mapping) for model in models):
            raise ValueError(f"A DistillationModel's models must be a list of named sections, but are {models}.")
        members = {key: part for model in models for key, part in model.items()}
        member = first or section.get("infer_model_name") or member or "Student"
        if member not in members:
            raise ValueError(f"The DistillationModel has no {member}. Pass one of {', '.join(members)} as prefix.")
        others = tuple(key for key in members if key != member)
        return replace(choose(members[member], rest), member=member, other_members=others)
    if section["name"] == "RecModel":
        alone = "backbone" in (prefix or "").split(".")
        return Architecture(checked(section.get("Backbone"), "Backbone"), None if alone else section)
    return Architecture(section)


def gear_layers(section: Any, name: str, inputs: int, has_bias: bool) -> tuple[HeadLayer, ...]:
    """What a RecModel's Neck or Head computes. Its weights are under `name`."""
    match checked(section, "A Neck or Head")["name"]:
        case "FC":
            return (HeadLayer("linear", f"{name}.fc", inputs, section.get("class_num", 0), has_bias),)
        case "BNNeck":
            return (HeadLayer("flatten", f"{name}.flatten"), HeadLayer("batch_norm", f"{name}.feat_bn", outputs=inputs))
        case "Tanh":
            return (HeadLayer("tanh", name),)
    raise ValueError(f"Only Paddle can run a {section['name']}. Build the model and fuse it.")


def check_head_reads_neck(head_feature_from: str, has_neck: bool) -> None:
    if has_neck and head_feature_from != "neck":
        raise ValueError(
            f"Only Paddle can run a head beside the neck (head_feature_from={head_feature_from!r}). Build the model "
            "and fuse it, or for the neck's features pass a config with infer_output_key: features."
        )
