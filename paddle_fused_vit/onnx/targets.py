"""The graph for each target, as its differences from the standard one."""

import numpy as np

from ..model.arrays import Array
from ..model.layers import Attention, Ffn, Norm
from .graph import StandardGraph
from .writer import MICROSOFT

# erf(x / sqrt(2)) = tanh(x * this polynomial in x^2), constant term first; GELU is then within 4e-6.
_TANH_FIT = (0.797827577, 0.0364699307, -1.25476162e-4, -3.04672057e-5, 1.11263212e-6)


class OnnxRuntimeGraph(StandardGraph):
    """With the fused operators that ONNX Runtime's optimiser does not reach by itself."""

    def add_and_norm(self, layer: Norm, x: str, pending: str | None) -> tuple[str, str]:
        if pending is None:
            return super().add_and_norm(layer, x, pending)
        inputs = [x, pending, *self.affine(layer)]
        normed, _, _, total = self.op.many("SkipLayerNormalization", inputs, 4, domain=MICROSOFT, epsilon=layer.epsilon)
        self.op.model.graph.node[-1].output[1:3] = ["", ""]  # the mean and deviation, for training
        return total, normed

    def attend(self, layer: Attention, x: str, tokens: int, queries: int) -> str:
        op = self.op
        sources = [(self.first_tokens(x, (tokens, layer.dim), queries), queries), (x, tokens), (x, tokens)]
        inputs: list[str | Array] = [
            op("Reshape", self.project(layer, rows, slice(part, part + 1)), [-1, length, layer.dim])
            for part, (rows, length) in enumerate(sources)
        ]
        if (bias := self.score_bias(layer, queries)) is not None:
            inputs += ["", "", bias]
        attended = op("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=layer.heads, scale=1.0)
        return op("Reshape", attended, [-1, layer.dim])

    def activated(self, layer: Ffn, x: str) -> str:
        if layer.activation != "gelu":
            return super().activated(layer, x)
        weight, bias = self.affine(layer.fc1)
        return self.op("BiasGelu", self.linear(x, weight, None), bias.astype(self.dtype), domain=MICROSOFT)


class MinimalGraph(StandardGraph):
    """For miniONNXRuntime, which has neither Pad nor Erf, and no norm without a bias."""

    def norm(self, layer: Norm, x: str) -> str:
        weight = self.weights[layer.weight]
        bias = np.zeros_like(weight) if layer.bias is None else self.weights[layer.bias]
        return self.op("LayerNormalization", x, weight, bias, axis=-1, epsilon=layer.epsilon)

    def make_room(self, patches: str, tokens: int, dim: int) -> str:
        return self.op("Concat", np.zeros((self.batch_size or 1, tokens, dim), np.float32), patches, axis=1)

    def erf_of_scaled(self, x: str) -> str:
        op, square = self.op, self.op("Mul", x, x)
        polynomial = op("Mul", square, np.float32(_TANH_FIT[-1]))
        for coefficient in _TANH_FIT[-2:0:-1]:
            polynomial = op("Mul", op("Add", polynomial, np.float32(coefficient)), square)
        return op("Tanh", op("Mul", op("Add", polynomial, np.float32(_TANH_FIT[0])), x))


GRAPHS = {"standard": StandardGraph, "onnxruntime": OnnxRuntimeGraph, "minimal": MinimalGraph}
