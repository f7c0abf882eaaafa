"""Reads a .pdparams file, which is a pickle, without Paddle and without running anything in it."""

import os
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...files import unchanged
from ...model.arrays import Array
from ...notice import notify
from ..tensors import widen_bfloat16

SUFFIX = ".pdparams"
_CONFIG = "a config, which goes in arch"
_OTHER_FILES = {
    ".pdopt": "the optimiser's state",
    ".pdstates": "the epoch and metric of a training run",
    ".yaml": _CONFIG,
    ".yml": _CONFIG,
    ".onnx": "an ONNX model, which only Predictor, inspect and compare take",
}


def exists(path: Path) -> bool:
    return path.exists() or Path(f"{path}{SUFFIX}").exists()


def find(path: Path) -> Path:
    """The weights that a path means, with or without its suffix, or as a folder."""
    # First, as in PaddleClas: a run leaves both best_model.pdparams and a folder best_model.
    if (with_suffix := Path(f"{path}{SUFFIX}")).is_file() and not path.is_file():
        return with_suffix
    if path.is_dir():
        return _find_in_folder(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}" + ("." if path.suffix == SUFFIX else f" or {with_suffix}."))
    if path.suffix in _OTHER_FILES:
        raise ValueError(f"{path} is {_OTHER_FILES[path.suffix]}. The weights are in the {SUFFIX} file from training.")
    return path


def in_folder(folder: Path) -> list[Path]:
    """Its own checkpoints, or else the best one as PaddleX files it."""
    return sorted(folder.glob(f"[!.]*{SUFFIX}")) or list(folder.glob(f"best_model/best_model{SUFFIX}"))


def _find_in_folder(folder: Path) -> Path:
    files = in_folder(folder)
    if len(files) == 1:
        return files[0]
    if (best := folder / f"best_model{SUFFIX}") in files:
        notify(f"{folder} holds {len(files)} checkpoints. Using {best.name}.")
        return best
    if files:
        raise ValueError(f"{folder} holds several checkpoints. Name one of {', '.join(file.name for file in files)}.")
    raise FileNotFoundError(f"{folder} holds no {SUFFIX} file, no exported model and no config.json.")


# NumPy's own unpickling trusts its input, so these stand in for it and only note what they get.
class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def build(self) -> Array:
        _, shape, dtype, column_major, data = self.state
        array = np.frombuffer(data, np.dtype(dtype.code).newbyteorder(dtype.order))
        return array.reshape(shape, order="F" if column_major else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.state = (1, shape, dtype, order == "F", data)
    return array


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda *_: None,
    ("collections", "OrderedDict"): OrderedDict,
    ("builtins", "tuple"): tuple,
    ("__builtin__", "tuple"): tuple,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # how protocol 2 writes bytes
}


class _ForbiddenError(ValueError):
    pass


# The Python unpickler, since the C one allocates whatever a damaged length or index asks for.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.partition(".")[0], name)
        if key not in _ALLOWED:
            raise _ForbiddenError(f"{module}.{name}")
        return _ALLOWED[key]


class _Bounded:
    """Reads no more than the file has, whatever a damaged length asks for.

    A memory map would do that too, but it ends the process if the file is saved again meanwhile.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self.readline = file, os.fstat(file.fileno()).st_size, file.readline

    def read(self, count: int, /) -> bytes:
        return self._file.read(min(count, self._size))


def _flatten(node: Any, name: str) -> dict[str, Array]:
    if isinstance(node, tuple) and len(node) == 2:  # a tensor in a nested dict is (its name, values)
        node = node[1]
    if isinstance(node, _Array):
        return {name: node.build()}
    if not isinstance(node, dict):
        return {}
    prefix = f"{name}." if name else ""
    arrays: dict[str, Array] = {}
    for key, child in node.items():
        arrays |= _flatten(child, f"{prefix}{key}")
    for key, split in node.get("UnpackBigParamInfor@@", {}).items():
        slices = [arrays.pop(prefix + part) for part in split["slices"]]
        arrays[prefix + key] = np.concatenate(slices).reshape(split["OriginShape"])
    return arrays


def read(path: Path) -> dict[str, Array]:
    """Every array in the file, with bfloat16 widened. Keys of nested dicts are joined with dots."""
    with unchanged(path), path.open("rb") as file:
        if (start := file.read(2))[:1] != pickle.PROTO:
            kind = "a zip archive, as PyTorch saves" if start == b"PK" else "not a pickle" if start else "empty"
            raise ValueError(f"{path} is {kind}. A {SUFFIX} file written by paddle.save is needed.")
        try:
            file.seek(0)
            arrays = _flatten(_Unpickler(_Bounded(file)).load(), "")
        except _ForbiddenError as error:
            raise ValueError(
                f"{path} asks for {error}, but only arrays and plain containers are read. "
                "Save the weights with paddle.save(model.state_dict(), path)."
            ) from None
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"{path} is cut short or damaged. Copy or download the {SUFFIX} file again.") from error
    return {key: widen_bfloat16(array) for key, array in arrays.items()}
