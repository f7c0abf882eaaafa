"""Takes a graph's ops in their order, as a parser takes words."""

from collections import deque
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ....model.arrays import Array
from . import graph
from .graph import FROM_IMAGES, Op


def decimal(value: Any) -> float:
    """A graph holds 1e-06 as the nearest float32."""
    return float(str(np.float32(np.ravel(value)[0])))


class Cursor:
    """What is left of a graph, and the weights that were taken from it."""

    def __init__(self, path: Path, ops: list[Op]) -> None:
        self.path, self.left = path, deque(ops)
        self.last = ops[0]
        self.weights: dict[str, Array] = {}

    def refuse(self, reason: str, op: Op | None = None) -> NoReturn:
        graph.refuse(self.path, op or self.last, reason)

    def next_is(self, *kinds: str, joins_two: bool = False) -> bool:
        if not self.left or self.left[0].kind not in kinds:
            return False
        return self.left[0].joins_two == joins_two

    def take(self, *kinds: str, joins_two: bool = False) -> Op:
        if not self.next_is(*kinds, joins_two=joins_two):
            self.refuse(f"a plain ViT has {kinds[0]} here", self.left[0] if self.left else None)
        self.last = self.left.popleft()
        return self.last

    def term(self, kind: str, size: int) -> Array | None:
        """The constant of an add or multiply, if one with a number for each channel comes next."""
        if self.next_is(kind) and (constant := self.left[0].constants[0]).size in (1, size):
            self.take(kind)
            return np.broadcast_to(constant.ravel(), size)
        return None

    def factor(self) -> float:
        """The product of the scalings that come next."""
        product = 1.0
        while self.next_is("scale") and not self.left[0].attributes["bias"]:
            product *= decimal(self.take("scale").constants[0])
        return product

    def linear(self) -> tuple[Array, Array | None]:
        op = self.take("matmul", "linear_v2")
        if op.operands[0] is not FROM_IMAGES or op.constants[0].ndim != 2:
            self.refuse("a plain ViT multiplies its tokens by a matrix of weights here")
        weight, *bias = op.constants
        weight = weight.T if op.attributes.get("transpose_y") or op.attributes.get("transpose_weight") else weight
        return weight, bias[0] if bias else self.term("add", weight.shape[1])

    def store(self, name: str, weight: Array, bias: Array | None) -> None:
        """A missing bias is one of zeros."""
        self.weights[f"{name}.weight"] = weight
        self.weights[f"{name}.bias"] = np.zeros(weight.shape[-1], np.float32) if bias is None else bias

    def layer_norm(self, name: str) -> float:
        """Returns its epsilon."""
        op = self.take("layer_norm")
        assert op.input is not None
        _, weight, bias = op.operands
        self.store(name, np.ones(op.input.shape[-1], np.float32) if weight is None else weight, bias)
        return decimal(op.attributes["epsilon"])

    def token_slice(self) -> tuple[int, int, bool]:
        """Its start and end, and whether it drops the axis."""
        op = self.take("slice")
        if op.attributes["axes"] != [1] or len(op.constants) != 2:
            self.refuse("only tokens can be picked")
        start, end = (int(np.ravel(bound)[0]) for bound in op.constants)
        return start, end, bool(op.attributes["decrease_axis"])
