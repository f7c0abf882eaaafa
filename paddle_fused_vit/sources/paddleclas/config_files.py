"""Reads PaddleClas's and PaddleX's YAML files, and finds those that PaddleX leaves with weights."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...text import read_text

TRAINING, INFERENCE = "config.yaml", "inference.yml"
_LABEL_KEYS = ("label_list", "label_0", "label_1")


class _Loader(yaml.SafeLoader):
    """Class names such as `no` and `010` stay text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:
            if key.value in _LABEL_KEYS and not value.tag.endswith(":null"):
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(item, yaml.ScalarNode):
                        item.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def _with_literals(node: Any) -> Any:
    """As PaddleClas reads `1e-6`, `None` and `(64, 256)`, which to YAML are text."""
    if isinstance(node, dict):
        return {key: value if key in _LABEL_KEYS else _with_literals(value) for key, value in node.items()}
    if isinstance(node, str):
        with suppress(ValueError, TypeError, SyntaxError):
            return ast.literal_eval(node)
    return node


def load(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no config {path}.")
    try:
        return _with_literals(yaml.load(read_text(path), _Loader))
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from error


def at(node: Any, *keys: str) -> Any:
    """The value under these nested keys, or None."""
    for key in keys:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def origin_of(path: Path | None) -> str:
    """For messages. A config that was given as a dict has no path."""
    return str(path or "the config")


def beside_checkpoint(path: Path) -> Iterator[Path]:
    """PaddleX writes config.yaml, NAME/NAME.pdparams and NAME/inference/inference.yml."""
    folder = path.absolute().parent
    in_own_folder = path.stem == folder.name or (folder.name, path.stem) == ("best_model", "model")
    places = [folder / TRAINING, *[folder.parent / TRAINING] * in_own_folder, folder / INFERENCE]
    return filter(Path.is_file, places + [folder / "inference" / INFERENCE] * in_own_folder)


def beside_graph(path: Path) -> Iterator[Path]:
    folder = path.absolute().parent
    checkpoint = folder.parent / f"{folder.parent.name}.pdparams"
    from_training = folder.name in ("inference", "inference_ema") and checkpoint.is_file()
    places = [folder / INFERENCE, folder / TRAINING, *[folder.parent.parent / TRAINING] * from_training]
    return filter(Path.is_file, places)
