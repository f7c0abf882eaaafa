"""The package's names for arrays, and two ways to compare them."""

import math
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Weights: TypeAlias = Mapping[str, Array]


def checksum(weight: Array) -> int:
    """Of its values in half precision, so that casting a model does not look like training it."""
    return zlib.crc32(weight.astype(np.float16).tobytes())


def relative_error(actual: Array, expected: Array) -> float:
    """Relative L2 error. Infinite where shapes differ or either side is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    difference = np.linalg.norm(actual.astype(np.float64).ravel() - expected.ravel())
    error = float(difference / max(float(np.linalg.norm(expected.ravel())), 1e-30))
    return error if math.isfinite(error) else math.inf
