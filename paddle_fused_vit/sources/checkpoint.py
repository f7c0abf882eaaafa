"""Finds the ViT in a PaddleClas checkpoint, and the architecture that its tensors fit."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from .. import zoo
from ..notice import notify
from ..spec import Array, Step, ViT, ViTSpec, Weights
from . import pdparams
from .tensors import misfits, summary, take

# A PaddleClas model name, or a config's Arch section: the name and that factory's arguments.
Arch: TypeAlias = str | Mapping[str, Any] | None

_LANDMARK = "patch_embed.proj.weight"


def split_arch(arch: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    arguments = {"name": arch} if isinstance(arch, str) else dict(arch)
    if not isinstance(arguments.get("name"), str):
        raise ValueError(f"arch needs a name, as in {{'name': 'ViT_base_patch16_224', ...}}, but is {arch}.")
    return zoo.find(arguments.pop("name")), {key: value for key, value in arguments.items() if key != "pretrained"}


def choose_prefix(found: Iterable[str], wanted: str | None, origin: object) -> str:
    """One of the places that hold a ViT, each empty or ending in a dot."""
    found = choices = list(found)
    if not found:
        raise ValueError(f"{origin} holds no plain ViT.")
    if wanted is not None:
        start = wanted.rstrip(".") + "." if wanted else ""
        choices = [start] if start in found else [prefix for prefix in found if prefix.startswith(start)]
    elif len(found) > 1:
        choices = [prefix for prefix in found if "teacher" not in prefix.lower()]
        if len(choices) == 1:
            notify(f"{origin} holds a teacher and a student. Using the student, {choices[0]!r}; see prefix.")
    if len(choices) != 1:
        raise ValueError(f"{origin} holds ViTs under {', '.join(map(repr, found))}. Pass one of these as prefix.")
    return choices[0]


def _under(tensors: Weights, prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _extract(path: Path, prefix: str | None) -> tuple[dict[str, Array], bool]:
    """The ViT's tensors with those that follow it in its wrapper, and whether that is a RecModel."""
    tensors = pdparams.read(path)
    if any("moment1" in name or "velocity" in name for name in tensors) and not any(_LANDMARK in n for n in tensors):
        raise ValueError(f"{path} is the optimiser's state. The weights are in the .pdparams file from training.")
    prefix = choose_prefix((name.removesuffix(_LANDMARK) for name in tensors if name.endswith(_LANDMARK)), prefix, path)
    parent, _, child = prefix.rstrip(".").rpartition(".")
    followers = {"backbone": ("neck.",), "model": ("fc_head.", "mlp.layers.")}.get(child, ())
    beside = _under(tensors, parent and f"{parent}.")
    after = {name: array for name, array in beside.items() if name.startswith(followers)}
    return _under(tensors, prefix) | after, child == "backbone"


def _width(tensors: Weights, name: str) -> int:
    return tensors[name].shape[-1] if name in tensors and tensors[name].ndim else 0


def _neck(tensors: Weights, inputs: int, path: Path) -> tuple[Step, ...]:
    """PaddleClas's FC and BNNeck."""
    steps: tuple[Step, ...] = ()
    if outputs := _width(tensors, "neck.fc.weight"):
        steps = (Step("linear", "neck.fc", inputs, outputs, "neck.fc.bias" in tensors),)
    elif "neck.feat_bn.weight" in tensors:
        steps = (Step("batch_norm", "neck.feat_bn", outputs=inputs),)
    known = {name for step in steps for name in step.weight_shapes()}
    if unknown := [name for name in tensors if name.startswith("neck.") and name not in known]:
        raise ValueError(f"{path} has a neck that only Paddle can build ({unknown[0]}). Load the model and fuse it.")
    return steps


def _spec_for(name: str, given: dict[str, Any], tensors: Weights, retrieval: bool, path: Path) -> ViTSpec:
    """The row's spec, with each option that wasn't given and that the tensors reveal."""
    make_spec, default = zoo.ZOO[name].family.make_spec, zoo.spec_of(name, **given)
    foundation = make_spec in (zoo.foundation_spec, zoo.aesthetic_spec)
    classes = _width(tensors, "head.fc_head.weight" if foundation else "head.weight")
    classes = classes or _width(tensors, "head.fc_head.bias" if foundation else "head.bias")
    found: dict[str, Any] = {"class_num": classes}
    if tensors[_LANDMARK].ndim == 4:
        found["in_chans"] = max(tensors[_LANDMARK].shape[1], 1)
    if "pos_embed" in tensors and tensors["pos_embed"].ndim == 3:
        side = math.isqrt(max(tensors["pos_embed"].shape[1] - len(default.prefix_tokens), 1))
        found["img_size"] = side * default.patch_size
    if foundation:
        found |= {"conv_bias": "patch_embed.proj.bias" in tensors, "output_dim": _width(tensors, "proj")}
        if retrieval and not classes:
            found |= {"return_embed": True, "return_mean_embed": True}
        if (found | given).get("return_embed"):  # then a missing `proj` must be an error
            found["output_dim"] = found["output_dim"] or default.proj_dim
    if make_spec is zoo.cae_spec:
        found |= {
            "init_values": float("blocks.0.gamma_1" in tensors),
            "use_abs_pos_emb": "pos_embed" in tensors,
            "sin_pos_emb": "pos_embed" in tensors,
            "use_rel_pos_bias": "blocks.0.attn.relative_position_bias_table" in tensors,
            "use_shared_rel_pos_bias": "rel_pos_bias.relative_position_bias_table" in tensors,
            "use_mean_pooling": "fc_norm.weight" in tensors,
        }
    spec = zoo.spec_of(name, **found | given)
    if foundation and not spec.class_num and "class_num" not in given:  # saved without a head: features
        spec = replace(spec, head=(), head_readout=spec.head_readout if spec.project else None)
    if retrieval:
        neck = _neck(tensors, spec.proj_dim if spec.project else spec.class_num or spec.embed_dim, path)
        spec = replace(spec, neck=neck, preprocessing=zoo.retrieval_preprocessing(spec.img_size))
    return spec


def _choose(fitting: dict[str, ViTSpec], tensors: Weights, path: Path) -> ViTSpec:
    """Narrows down by the tensors that are used, the row's own image size, and the names in the path."""
    words = f"{path.parent.parent.name}/{path.parent.name}/{path.stem}"
    used = {name: len(spec.weight_shapes().keys() & tensors.keys()) for name, spec in fitting.items()}
    merits = {
        name: (used[name], spec.img_size == zoo.spec_of(name).img_size, bool(re.search(rf"(?<![A-Za-z]){name}", words)))
        for name, spec in fitting.items()
    }
    fitting = {name: spec for name, spec in fitting.items() if merits[name] == max(merits.values())}
    specs = list(fitting.values())
    if len({spec.computation for spec in specs}) > 1:
        raise ValueError(f"{path} fits {', '.join(fitting)}, which compute differently. Pass one of them as arch.")
    return specs[0] if len(set(specs)) == 1 else specs[0].computation


def read(path: Path, arch: Arch, prefix: str | None) -> ViT:
    tensors, retrieval = _extract(path, prefix)
    rows: dict[str, dict[str, Any]] = {name: {} for name in zoo.ZOO} if arch is None else dict([split_arch(arch)])
    specs = {name: _spec_for(name, given, tensors, retrieval, path) for name, given in rows.items()}
    problems = {name: misfits(spec, tensors) for name, spec in specs.items()}
    if all(problems.values()):
        nearest = min(problems, key=lambda name: len(problems[name]))
        verdict = f"does not fit {nearest}" if arch else f"fits no PaddleClas ViT. The nearest is {nearest}"
        raise ValueError(f"{path} {verdict}: {summary(problems[nearest])}.")
    spec = _choose({name: spec for name, spec in specs.items() if not problems[name]}, tensors, path)
    strange = next((name for name in tensors if name.startswith("head.") and not name.startswith("head.fc_")), None)
    if strange and not spec.class_num and not spec.neck:
        notify(f"{path} has a head that only Paddle can build ({strange}), so the model returns features.")
    return ViT(spec, take(spec, tensors, path))


def read_for(spec: ViTSpec, path: Path, name: str) -> Weights:
    """The weights for a model that is already built. Only a `proj` that it never uses may be absent."""
    tensors, _ = _extract(path, None)
    if spec.qkv_bias == "qv":  # as PaddleClas's loader starts CAE from a pretraining checkpoint
        if not spec.final_norm and "fc_norm.weight" not in tensors:
            tensors = {re.sub(r"^norm\.", "fc_norm.", key): array for key, array in tensors.items()}
        table = "relative_position_bias_table"
        if spec.relative_bias and not spec.shared_relative_bias and f"rel_pos_bias.{table}" in tensors:
            shared = tensors.pop(f"rel_pos_bias.{table}")
            tensors |= {f"blocks.{index}.attn.{table}": shared for index in range(spec.depth)}
    if not spec.project and "proj" not in tensors:
        spec = replace(spec, proj_dim=0)
    if problems := misfits(spec, tensors):
        raise ValueError(f"{path} does not fit {name}: {summary(problems)}. load() reads the options from the file.")
    return take(spec, tensors, path)
