"""Reads an export's .pdiparams file.

Paddle's own reader allocates whatever a damaged length asks for, and misses an end within the last tensor.
"""

import math
import struct
from pathlib import Path

import numpy as np

from ....files import unchanged
from ....model.arrays import Array

# Before each tensor: a version, the count of LoD levels and another version, all zero; then its TensorDesc's length.
_HEADER = struct.Struct("<IQII")
_DTYPES = {
    "BOOL": "?",
    "INT8": "i1",
    "UINT8": "u1",
    "INT32": "<i4",
    "INT64": "<i8",
    "BF16": "<u2",  # as Paddle hands it to NumPy
    "FP16": "<f2",
    "FP32": "<f4",
    "FP64": "<f8",
}


def read(path: Path) -> list[Array]:
    """The tensors, which have no names. They are stored in the order of their names in the graph."""
    from paddle.base.proto.framework_pb2 import VarType

    arrays: list[Array] = []
    size = path.stat().st_size
    with unchanged(path), path.open("rb") as file:
        while header := file.read(_HEADER.size):
            *zeros, length = _HEADER.unpack(header)
            if any(zeros) or length > size - file.tell():
                raise ValueError(f"tensor {len(arrays)} has a wrong header")
            description = VarType.TensorDesc.FromString(file.read(length))
            dtype, count = np.dtype(_DTYPES[VarType.Type.Name(description.data_type)]), math.prod(description.dims)
            if not 0 <= count * dtype.itemsize <= size - file.tell():
                raise ValueError(f"tensor {len(arrays)} is not whole")
            arrays.append(np.fromfile(file, dtype, count).reshape(description.dims))
    return arrays
