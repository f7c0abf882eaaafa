"""Finds the ViT in a PaddleClas checkpoint, and accounts for every tensor in the file."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...model import families
from ...model.arrays import Array, Weights
from ...model.head import HeadLayer
from ...model.spec import ViT, ViTSpec
from ...notice import notify
from ..outputs import as_classifier, as_features
from ..overrides import Overrides
from ..tensors import misfits, refuse_unused, summary, take
from . import pdparams
from .architecture import MARGIN_HEADS, Architecture, check_head_reads_neck, checked, gear_layers
from .config import Config, names_in_path

_LANDMARK = "patch_embed.proj.weight"
# PaddleClas saves a loss's own state with the model. Other training loops nest the optimiser's beside it.
_TRAINING_STATE = re.compile(r"(loss_func|optimizer|lr_scheduler)\..*|scaler\.scale")
# Prefixes that say how a state dict was filed. Any other is a layer of the user's own, with its own forward.
_CONTAINERS = re.compile(r"((model|module|state_dict|_layers|\w*student\w*)\.)*", re.IGNORECASE)
_STOCK_HEAD = re.compile(r"(head|head_dist|head\.fc_head)\.(weight|bias)")


def is_teacher(name: str) -> bool:
    return "teacher" in name.lower()


def as_prefix(name: str) -> str:
    return f"{name.rstrip('.')}." if name else ""


def parent_prefix(prefix: str) -> str:
    """Of the layer that holds this one."""
    return as_prefix(prefix.rstrip(".").rpartition(".")[0])


def choose_prefix(found: Iterable[str], wanted: str | None, origin: object) -> str:
    """One of the places that hold a ViT, each empty or ending in a dot."""
    found = choices = list(found)
    if not found:
        raise ValueError(f"{origin} holds no plain ViT.")
    if wanted is not None:
        start = as_prefix(wanted)
        choices = [start] if start in found else [prefix for prefix in found if prefix.startswith(start)]
    elif not (choices := [prefix for prefix in found if not is_teacher(prefix)]):
        raise ValueError(f"{origin} has no student that is a plain ViT. For its teacher, pass prefix={found[0]!r}.")
    elif len(choices) == 1 and len(found) > 1:
        notify(f"{origin} holds a teacher and a student. Using the student, {choices[0]!r}; see prefix.")
    if len(choices) != 1:
        raise ValueError(f"{origin} holds ViTs under {', '.join(map(repr, found))}. Pass one of these as prefix.")
    return choices[0]


def under(tensors: Weights, prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def open_checkpoint(path: Path) -> tuple[dict[str, Array], list[str]]:
    """Its tensors without the state of training, and the prefixes that hold a ViT."""
    tensors = pdparams.read(path)
    found = [name.removesuffix(_LANDMARK) for name in tensors if name.endswith(_LANDMARK)]
    if not found and any("moment1" in name or "velocity" in name for name in tensors):
        raise ValueError(f"{path} is the optimiser's state. The weights are in the .pdparams file from training.")
    return {name: array for name, array in tensors.items() if not _TRAINING_STATE.fullmatch(name)}, found


def _locate(path: Path, prefix: str | None, stated: Architecture | None) -> tuple[dict[str, Array], str]:
    """The tensors that must all be used, and where among them the ViT is."""
    tensors, found = open_checkpoint(path)
    wanted = prefix
    if prefix is None and stated and stated.member:
        # best_model_student.pdparams holds the student alone, without its prefix.
        members = {name.partition(".")[0] for name in tensors} & {stated.member, *stated.other_members}
        wanted = stated.member if members or stated.member != "Student" else None
    at = choose_prefix(found, wanted, path)

    def is_left_out(name: str) -> bool:
        if prefix is not None:
            return not name.startswith(as_prefix(prefix))
        first = name.partition(".")[0]
        beside = bool(at) and not at.startswith(f"{first}.")
        return beside and (is_teacher(first) or bool(stated and first in stated.other_members))

    return {name: array for name, array in tensors.items() if not is_left_out(name)}, at


def _width(tensors: Weights, name: str) -> int:
    return tensors[name].shape[-1] if name in tensors and tensors[name].ndim else 0


def _spec_for(name: str, given: dict[str, Any], tensors: Weights) -> ViTSpec:
    """The name's spec, with each option that wasn't given and that one tensor's presence or shape settles.

    The image size is not among them: a position table does not say how its rows form a grid.
    """
    make_spec = families.ZOO[name].family.make_spec
    foundation = make_spec in (families.foundation_spec, families.aesthetic_spec)
    head = "head.fc_head" if foundation else "head"
    classes = _width(tensors, f"{head}.weight") or _width(tensors, f"{head}.bias")
    found: dict[str, Any] = {"class_num": classes}
    if tensors[_LANDMARK].ndim == 4:
        found["in_chans"] = max(tensors[_LANDMARK].shape[1], 1)
    if foundation:
        found["conv_bias"] = "patch_embed.proj.bias" in tensors
        if "proj" in tensors or not given.get("return_embed"):  # with it, a missing `proj` must be an error
            found["output_dim"] = _width(tensors, "proj")
    if make_spec is families.cae_spec:
        found |= {
            "init_values": float("blocks.0.gamma_1" in tensors),
            "use_abs_pos_emb": "pos_embed" in tensors,
            "sin_pos_emb": "pos_embed" in tensors,
            "use_rel_pos_bias": "blocks.0.attn.relative_position_bias_table" in tensors,
            "use_shared_rel_pos_bias": "rel_pos_bias.relative_position_bias_table" in tensors,
            "use_mean_pooling": "fc_norm.weight" in tensors,
        }
    spec = families.spec_of(name, **found | given)
    if foundation and not spec.class_num and "class_num" not in given:  # saved without a head: features
        spec = replace(spec, head=(), head_readout=spec.head_readout if spec.project else None)
    return spec


def _name_from_path(path: Path, tensors: Weights) -> str:
    """Shapes can't tell heads, epsilon or preprocessing, so they only narrow down the names in the path."""
    problems = {name: misfits(_spec_for(name, {}, tensors), tensors) for name in families.ZOO}
    fitting = [name for name in families.ZOO if not problems[name]]
    named = names_in_path("/".join(path.absolute().parts[-3:]))
    if len(chosen := [name for name in named if name in fitting] or named) == 1:
        return chosen[0]
    nearest = min(problems, key=lambda name: len(problems[name]))
    shapes = f"fit {', '.join(fitting)}" if fitting else f"are nearest to {nearest}: {summary(problems[nearest])}"
    raise ValueError(
        f"{path} does not say which model it is. Pass the config that it was trained with as arch, "
        f"or a model's name if that was PaddleClas's stock one. Its shapes {shapes}."
    )


def _with_gears(spec: ViTSpec, section: Any, gears: dict[str, Array], config: Config) -> tuple[ViTSpec, bool]:
    """Appends a RecModel's neck and head. Takes out of `gears` what its output does not pass through.

    Also returns whether that output is logits.
    """
    neck, head = section.get("Neck"), section.get("Head")
    stop = checked(section.get("BackboneStopLayer") or {"name": "head"}, "BackboneStopLayer")["name"]
    if stop not in ("head", "flatten"):  # the last layer, and one that a ViT does not have
        raise ValueError(f"BackboneStopLayer {stop!r} is not implemented. Export the model, and pass that folder.")
    head_name = head and checked(head, "Head")["name"]
    classifies = bool(head) and head_name not in MARGIN_HEADS and not config.gives_features
    if config.output_key == "backbone":
        neck = None
        gears.clear()
    if classifies:
        check_head_reads_neck(section.get("head_feature_from", "neck"), bool(neck))
    else:
        for key in MARGIN_HEADS.get(head_name, ("fc.weight", "fc.bias") if head_name == "FC" else ()):
            gears.pop(f"classifier.{key}", None)
    width = spec.proj_dim if spec.project else spec.class_num or spec.embed_dim
    layers: tuple[HeadLayer, ...] = ()
    for name, gear in (("neck", neck), ("classifier", classifies and head)):
        if gear:
            layers += gear_layers(gear, name, width, f"{name}.fc.bias" in gears)
            width = layers[-1].outputs or width
    return replace(spec, neck=spec.neck + layers), classifies


def _take_followers(beside: dict[str, Array], at: str, names: dict[str, str]) -> dict[str, Array]:
    """Moves out of `beside` the layers that follow the ViT in its wrapper. `names` maps theirs to ours."""
    owner = parent_prefix(at)
    return {
        ours + key: beside.pop(owner + theirs + key)
        for theirs, ours in names.items()
        for key in under(beside, owner + theirs)
    }


def _check_foundation_release(path: Path, tensors: Weights, given: dict[str, Any], whole_config: bool) -> None:
    """Older releases of foundation_vit.py computed something else under the same names."""
    if "head.fc_head.weight" in tensors and "proj" not in tensors and "output_dim" not in given:
        raise ValueError(
            f"{path} has a head and no proj, as PaddleClas saved them up to 2.5.1, whose heads read other tokens. "
            "Export it with that release, and pass the exported folder."
        )
    if whole_config and "patch_embed.proj.bias" in tensors and "conv_bias" not in given:
        raise ValueError(
            f"{path} has patch_embed.proj.bias, which PaddleClas 2.6 would drop with this config. "
            "If the model was trained with it, add conv_bias: True to its Arch section."
        )


def read(path: Path, config: Config | None, prefix: str | None, overrides: Overrides) -> ViT:
    stated = config.architecture(prefix) if config and config.section else None
    if config and config.has_ml_decoder:
        raise ValueError("Only Paddle can run an ML-Decoder head. Build the model in PaddleClas and fuse it.")
    everything, at = _locate(path, prefix, stated)
    tensors = under(everything, at)
    beside = {name: array for name, array in everything.items() if not name.startswith(at)}
    rec_model = stated and stated.rec_model
    is_backbone = f".{at}".endswith(".backbone.")
    wrapper = at.removeprefix(as_prefix(prefix or (stated.member if stated else "")))
    if not rec_model and not _CONTAINERS.fullmatch(wrapper):
        raise ValueError(
            f"{path} holds a ViT under {at!r}, and only a config can say what follows it: a Tanh neck, for one, has "
            f"no tensors. For a RecModel, pass its config as arch. For the ViT alone, pass prefix={at!r}."
        )
    if rec_model and not is_backbone:
        raise ValueError(f"The config is for a RecModel, but {path} has no ViT under 'backbone.'.")
    if config is None or stated is None:
        section = {"name": _name_from_path(path, tensors)}
        config, stated = replace(config, section=section) if config else Config(section), Architecture(section)

    name, given = families.find(stated.name), stated.arguments
    if families.ZOO[name].family.make_spec is families.foundation_spec:
        _check_foundation_release(path, tensors, given, whole_config="Arch" in config.document)
    try:
        spec, classifies = _spec_for(name, given, tensors), False
    except (ValueError, TypeError) as error:
        raise type(error)(f"The arguments of {name} in {config.origin} are wrong. {error}") from error
    if name == families.AESTHETIC or given.get("return_embed") or given.get("class_num") == 0:  # the head is not wanted
        tensors = {key: array for key, array in tensors.items() if not _STOCK_HEAD.fullmatch(key)}
    if name == families.AESTHETIC:
        tensors |= _take_followers(beside, at, {"fc_head.": "fc_head.", "mlp.": "mlp."})
    if rec_model:
        gears = _take_followers(beside, at, {"neck.": "neck.", "head.": "classifier."})
        spec, classifies = _with_gears(spec, rec_model, gears, config)
        unused = [key.replace("classifier.", "head.", 1) for key in gears if key not in spec.weight_shapes()]
        refuse_unused(unused, path, f"Is {config.origin} the one that it was trained with?")
        tensors |= gears

    if problems := misfits(spec, tensors):
        hint = " For another image size, state img_size in arch." * any("pos_embed has shape" in p for p in problems)
        raise ValueError(f"{path} does not fit {name}: {summary(problems)}.{hint}")
    shapes = spec.weight_shapes()
    way_out = f"For the ViT alone, pass prefix={at!r}." if beside else "Build the model in Paddle and fuse it."
    refuse_unused([*beside, *(at + key for key in tensors if key not in shapes)], path, way_out)
    vit = ViT(spec, take(spec, tensors, path))
    if rec_model:
        vit = as_classifier(vit) if classifies else as_features(vit)
    return config.describe(vit, overrides, prefix)
