"""Repositories and folders in the Hugging Face layout."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..spec import Array, ViT
from . import timm_models, transformers_models
from .tensors import misfits, summary, take


def download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=["*config.json", "model*.safetensors"]))
    except Exception as error:  # the hub's errors share no base class with those of its transport
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{repository} is no file here, and the Hugging Face hub did not give it ({reason}). "
            "Behind a mirror, set HF_ENDPOINT."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is no JSON object: {error}") from error


def _read_tensors(folder: Path) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "numpy") as file:
                names = file.keys()
                if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                    import ml_dtypes  # noqa: F401 (teaches NumPy that type, and takes half a second)
                tensors |= {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or damaged ({error}). Download it again.") from error
    if not tensors:
        raise FileNotFoundError(f"{folder} has no model.safetensors. PyTorch's pickles are not read.")
    return tensors


def read(folder: Path) -> ViT:
    config = _read_json(folder / "config.json")
    try:
        if "architecture" in config:
            spec, tensors = timm_models.convert(config, _read_tensors(folder))
        else:
            path = folder / "preprocessor_config.json"
            preprocessor = _read_json(path) if path.exists() else None
            spec, tensors = transformers_models.convert(config, preprocessor, _read_tensors(folder))
    except KeyError as error:
        raise ValueError(f"{folder} lacks {error}.") from error
    if problems := misfits(spec, tensors):
        raise ValueError(f"{folder} does not fit its config.json: {summary(problems)}.")
    return ViT(spec, take(spec, tensors, folder))
