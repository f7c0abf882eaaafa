"""Appends nodes and constants to a model, in place: protobuf can't copy one of over 2 GB."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..model.arrays import Array

OPSET, IR_VERSION = 17, 8  # a newer onnx package would stamp a version that older runtimes reject
MICROSOFT = "com.microsoft"


class Writer:
    def __init__(self) -> None:
        self.model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="paddle_fused_vit")
        self.model.opset_import.add(domain="", version=OPSET)
        self.model.graph.name = "vit"
        self.scope = ""  # starts the names of new nodes, so that a profile reads like the model
        self.constant_bytes = 0
        self._counts: Counter[str] = Counter()
        self._small_constants: dict[Any, str] = {}

    def _name(self, kind: str) -> str:
        base = f"{self.scope}/{kind}"
        self._counts[base] += 1
        return base if self._counts[base] == 1 else f"{base}_{self._counts[base]}"

    def constant(self, array: Array) -> str:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 4096 else None
        if key in self._small_constants:
            return self._small_constants[key]
        name = self._name("constant")
        self.model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
        self.constant_bytes += array.nbytes
        if key is not None:
            self._small_constants[key] = name
        return name

    def many(self, op: str, inputs: Sequence[Any], outputs: int, **attributes: Any) -> list[str]:
        """An input is a tensor's name, an array or NumPy scalar, or a list of integers."""
        names = [
            value if isinstance(value, str) else self.constant(np.asarray(value, getattr(value, "dtype", np.int64)))
            for value in inputs
        ]
        name = self._name(op)
        results = [f"{name}:{index}" for index in range(outputs)]
        self.model.graph.node.append(helper.make_node(op, names, results, name, **attributes))
        if attributes.get("domain") and len(self.model.opset_import) == 1:
            self.model.opset_import.add(domain=attributes["domain"], version=1)
        return results

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(op, inputs, 1, **attributes)[0]

    def add_input(self, name: str, shape: Sequence[int | str]) -> str:
        self.model.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def finish(self, outputs: Mapping[str, tuple[str, Sequence[int | str]]]) -> onnx.ModelProto:
        """Gives each output's tensor its public name."""
        public = {tensor: name for name, (tensor, _) in outputs.items()}
        for node in self.model.graph.node:
            for names in (node.input, node.output):
                names[:] = [public.get(name, name) for name in names]
        for name, (_, shape) in outputs.items():
            self.model.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return self.model
