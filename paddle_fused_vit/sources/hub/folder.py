"""A folder as transformers or timm saves it: which files are read, and that every tensor in them is used."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...files import unchanged
from ...model.arrays import Array
from ...model.positions import resized
from ...model.spec import ViT
from ...text import read_text
from ..overrides import Overrides
from ..tensors import misfits, refuse_unused, summary, take
from . import processors, timm_models, transformers_models

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")


class AdapterError(ValueError):
    pass


def is_hub_path(path: Path) -> bool:
    is_file = path.name == CONFIG or path.name.endswith((".safetensors", ".safetensors.index.json"))
    return is_file or (path / CONFIG).exists() or (path / "adapter_config.json").exists()


def refuse_adapter(names: Collection[str], origin: object) -> None:
    if adapter := next(
        (name for name in sorted(names) if name.startswith(("adapter_config.", "adapter_model."))), None
    ):
        raise AdapterError(
            f"{origin} holds an adapter ({adapter}), which is not implemented. Merge it into the model's weights "
            "and save those, as PEFT's merge_and_unload does."
        )


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}.")
    text = read_text(path)
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is no JSON object: {error}") from error


def shards(index: Path) -> list[Path]:
    return [index.with_name(name) for name in dict.fromkeys(_read_json(index)["weight_map"].values())]


def _weight_files(path: Path, folder: Path, config: dict[str, Any]) -> list[Path]:
    """The file that was named; or else the one that the folder's library loads."""
    if path.is_dir() or path.name == CONFIG:
        names = [config["transformers_weights"]] if config.get("transformers_weights") else [WEIGHTS, INDEX]
        if not (found := [(folder / CONFIG).with_name(name) for name in names if (folder / name).is_file()]):
            raise FileNotFoundError(f"{folder} has no {names[0]}. PyTorch's pickles are not read.")
        path = found[0]
    return shards(path) if path.suffix == ".json" else [path]


def _read_tensors(paths: list[Path]) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for path in paths:
        try:
            # Not mapped, which would end the process if the file is saved again meanwhile.
            with unchanged(path), safe_open(path, "numpy", backend="pread") as file:
                names = file.keys()
                if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                    import ml_dtypes  # noqa: F401 (teaches NumPy that type, and takes half a second)
                if twice := sorted(tensors.keys() & names):
                    raise ValueError(f"{twice[0]} is in {path} and in another shard.")
                tensors |= {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or damaged ({error}). Download it again.") from error
    return tensors


def _processor(folder: Path) -> tuple[str, dict[str, Any] | None]:
    """The image processor's file and settings. transformers 5 may nest them in the processor's."""
    nested, own = (folder / name for name in PROCESSOR_CONFIGS)
    if nested.is_file() and (settings := _read_json(nested).get("image_processor")):
        return nested.name, settings
    return own.name, _read_json(own) if own.is_file() else None


def read(path: Path, origin: str, img_size: tuple[int, int] | None, overrides: Overrides) -> ViT:
    """`path` is the folder or one of its files, and `origin` what the user called it."""
    folder = path if path.is_dir() else path.parent
    refuse_adapter([file.name for file in folder.iterdir()], origin)
    config = _read_json(folder / CONFIG)
    try:
        tensors = _read_tensors(_weight_files(path, folder, config))
        if "architecture" in config:
            spec, weights = timm_models.convert(config, tensors)
            img_size = size = img_size or timm_models.picture_size(config, spec)
            preprocessing = overrides.own_preprocessing(
                lambda: timm_models.preprocessing(config, spec.in_chans, size),
                f"the {CONFIG} of {origin}",
            )
        else:
            spec, weights = transformers_models.convert(config, tensors)
            name, settings = _processor(folder)
            preprocessing = overrides.own_preprocessing(
                lambda: None if settings is None else processors.read(settings, config["model_type"], spec.in_chans),
                f"the {name} of {origin}",
            )
    except KeyError as error:
        raise ValueError(f"{origin} lacks {error}.") from error
    if problems := misfits(spec, weights):
        raise ValueError(f"{origin} does not fit its {CONFIG}: {summary(problems)}.")
    shapes = spec.weight_shapes()
    refuse_unused((name for name in weights if name not in shapes), origin, "Only its own library can run it.")
    spec = replace(spec, preprocessing=preprocessing)
    vit = ViT(spec, take(spec, weights, origin))
    return resized(vit, img_size) if img_size else vit
