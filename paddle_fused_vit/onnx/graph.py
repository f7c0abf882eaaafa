"""A program as an ONNX graph, in standard operators."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ..model.arrays import Array, Shape, Weights
from ..model.layers import (
    Attention,
    Average,
    BatchNorm,
    Embed,
    Ffn,
    Flatten,
    Keep,
    Layer,
    Linear,
    Norm,
    Normalize,
    Output,
    Pool,
    Resume,
    Tanh,
    Weight,
)
from ..model.program import Program
from .linear import FloatLinear, Int8Linear
from .writer import Writer

INPUT, BATCH = "images", "batch"


@dataclass(frozen=True)
class Value:
    """The result of a layer."""

    name: str
    shape: Shape  # after the batch
    as_rows: bool = False  # the tensor is [batch * tokens, dim], so that each linear layer is one Gemm
    pending: str | None = None  # a branch that is still to be added, which some runtimes fuse into the next norm


class StandardGraph:
    def __init__(self, weights: Weights, precision: str, batch_size: int | None) -> None:
        self.weights = weights
        self.op = Writer()
        self.dtype = np.float16 if precision == "fp16" else np.float32
        self.linear = Int8Linear(self.op) if precision == "int8" else FloatLinear(self.op, self.dtype)
        self.batch_size = batch_size

    def add_program(self, program: Program, image_shape: Shape) -> dict[str, Value]:
        """Returns its outputs."""
        x = Value(self.op.add_input(INPUT, [self.batch_size or BATCH, *image_shape]), image_shape)
        results: list[Value] = []
        outputs = {}
        for layer in program:
            if isinstance(layer, Resume):
                x = results[layer.source]
            elif isinstance(layer, Average):
                x = replace(x, name=self.op("Mul", self.op("Add", results[layer.source].name, x.name), np.float32(0.5)))
            elif isinstance(layer, Output):
                outputs[layer.name] = self.settled(x)
            else:
                x = self.add_layer(layer, x)
            results.append(x)
        return outputs

    def scores(self, logits: Value, activation: str) -> Value:
        name = self.op("Sigmoid", logits.name) if activation == "sigmoid" else self.op("Softmax", logits.name, axis=-1)
        return Value(name, logits.shape)

    def finish(self, outputs: dict[str, Value]) -> onnx.ModelProto:
        tensors: dict[str, tuple[str, list[int | str]]] = {}
        for name, value in outputs.items():
            is_taken = any(value.name == tensor for tensor, _ in tensors.values())  # a tensor can't have two names
            tensor = self.op("Reshape", value.name, [-1, *value.shape]) if is_taken else value.name
            tensors[name] = tensor, [self.batch_size or BATCH, *value.shape]
        return self.op.finish(tensors)

    def add_layer(self, layer: Layer, x: Value) -> Value:
        match layer:
            case Embed():
                return self.embed(layer, x)
            case Attention():
                return self.attention(layer, x)
            case Ffn():
                return self.ffn(layer, x)
            case Norm() if x.as_rows and x.pending is None:  # before the first block
                return replace(x, name=self.norm(layer, x.name))
        self.op.scope = "head"
        return self.head_layer(layer, self.settled(x))

    def settled(self, x: Value) -> Value:
        """With nothing pending, and in its own shape. Norms come after this, for the reason in first_tokens."""
        name = x.name if x.pending is None else self.op("Add", x.name, x.pending)
        return Value(self.op("Reshape", name, [-1, *x.shape]) if x.as_rows else name, x.shape)

    def optional(self, weight: Weight | None) -> Array | None:
        return None if weight is None else self.weights[weight]

    def affine(self, layer: Norm | Linear) -> list[Array]:
        return [self.weights[name] for name in (layer.weight, layer.bias) if name is not None]

    def embed(self, layer: Embed, images: Value) -> Value:
        op, size, prefix = self.op, layer.patch_size, len(layer.prefix)
        op.scope = "patch_embed"
        patches = math.prod(side // size for side in images.shape[1:])
        x = op("Conv", images.name, self.weights[layer.weight], kernel_shape=[size] * 2, strides=[size] * 2)
        x = op("Transpose", op("Reshape", x, [-1, layer.dim, patches]), perm=[0, 2, 1])

        # Prefix tokens, bias and positions are one constant.
        offsets = np.zeros((1, prefix + patches, layer.dim), np.float32)
        for token, name in enumerate(layer.prefix):
            offsets[0, token] = self.weights[name].ravel()
        if layer.bias:
            offsets[0, prefix:] = self.weights[layer.bias]
        if layer.positions:
            offsets += self.weights[layer.positions]
        x = op("Add", self.make_room(x, prefix, layer.dim) if prefix else x, offsets)
        return Value(op("Reshape", x, [-1, layer.dim]), offsets.shape[1:], as_rows=True)

    def make_room(self, patches: str, tokens: int, dim: int) -> str:
        return self.op("Pad", patches, [0, tokens, 0, 0, 0, 0])

    def norm(self, layer: Norm, x: str) -> str:
        return self.op("LayerNormalization", x, *self.affine(layer), axis=-1, epsilon=layer.epsilon)

    def add_and_norm(self, layer: Norm, x: str, pending: str | None) -> tuple[str, str]:
        x = x if pending is None else self.op("Add", x, pending)
        return x, self.norm(layer, x)

    def start_branch(self, layer: Attention | Ffn, first: Linear, x: Value) -> tuple[str, str]:
        """The stream, and what the branch's `first` product takes."""
        assert x.as_rows and layer.norm and layer.residual, "only a ViT's own blocks are exported"
        self.op.scope = first.weight.rsplit(".", 2)[0]
        stream, normed = self.add_and_norm(layer.norm, x.name, x.pending)
        return stream, self.linear.from_stream(normed)

    def end_branch(self, last: Linear, x: str) -> str:
        weight, bias = self.affine(last)
        return self.linear.to_stream(x, weight, bias, self.optional(last.layer_scale))

    def attention(self, layer: Attention, x: Value) -> Value:
        tokens = x.shape[0]
        queries = layer.keep.length or tokens
        stream, normed = self.start_branch(layer, layer.qkv, x)
        branch = self.end_branch(layer.projection, self.attend(layer, normed, tokens, queries))
        return Value(self.first_tokens(stream, x.shape, queries), (queries, layer.dim), as_rows=True, pending=branch)

    def first_tokens(self, rows: str, shape: Shape, count: int) -> str:
        if count == shape[0]:
            return rows
        # In an int8 graph, OpenVINO moves a norm's scale through a reshape to [batch, tokens, dim] as if
        # the tokens were its channels, and then fails or answers wrongly. With an axis of 1 before them it does not.
        x = self.op("Slice", self.op("Reshape", rows, [-1, 1, *shape]), [0], [count], [2])
        return self.op("Reshape", x, [-1, shape[1]])

    def project(self, layer: Attention, x: str, parts: slice) -> str:
        """Some of q, k and v. The scale is folded into q."""
        columns = slice(parts.start * layer.dim, parts.stop * layer.dim)
        scale = np.repeat(np.array([layer.scale, 1, 1], np.float32), layer.dim)[columns]
        bias = self.optional(layer.qkv.bias)
        if layer.q_bias and layer.v_bias:
            apart = np.concatenate(
                [self.weights[layer.q_bias], np.zeros(layer.dim, np.float32), self.weights[layer.v_bias]]
            )
            bias = apart if bias is None else bias + apart
        weight = self.weights[layer.qkv.weight][:, columns] * scale
        return self.linear(x, weight, None if bias is None else bias[columns] * scale)

    def score_bias(self, layer: Attention, queries: int) -> Array | None:
        """[1, heads, queries, keys]"""
        biases = [self.weights[bias.table][self.weights[bias.index][:queries]] for bias in layer.position_biases]
        return np.moveaxis(np.sum(biases, axis=0), 2, 0)[None].astype(self.dtype) if biases else None

    def attend(self, layer: Attention, x: str, tokens: int, queries: int) -> str:
        op = self.op

        def heads(rows: str, length: int, parts: slice) -> list[str]:
            count = parts.stop - parts.start
            shape = [-1, length, count * layer.heads, layer.dim // layer.heads]
            y = op("Transpose", op("Reshape", self.project(layer, rows, parts), shape), perm=[0, 2, 1, 3])
            return op.many("Split", [y, [layer.heads] * count], count, axis=1) if count > 1 else [y]

        if queries == tokens:
            q, k, v = heads(x, tokens, slice(0, 3))
        else:
            (q,) = heads(self.first_tokens(x, (tokens, layer.dim), queries), queries, slice(0, 1))
            k, v = heads(x, tokens, slice(1, 3))
        scores = op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2]))
        if (bias := self.score_bias(layer, queries)) is not None:
            scores = op("Add", scores, bias)
        attended = op("MatMul", op("Softmax", scores, axis=-1), v)
        return op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [-1, layer.dim])

    def ffn(self, layer: Ffn, x: Value) -> Value:
        stream, normed = self.start_branch(layer, layer.fc1, x)
        return replace(x, name=stream, pending=self.end_branch(layer.fc2, self.activated(layer, normed)))

    def activated(self, layer: Ffn, x: str) -> str:
        op, x = self.op, self.linear(x, *self.affine(layer.fc1))
        if layer.activation == "quick_gelu":
            return op("Mul", x, op("Sigmoid", op("Mul", x, self.dtype(1.702))))
        assert layer.activation == "gelu"
        return op("Mul", op("Mul", x, op("Add", self.erf_of_scaled(x), self.dtype(1))), self.dtype(0.5))

    def erf_of_scaled(self, x: str) -> str:
        return self.op("Erf", self.op("Div", x, self.dtype(np.sqrt(2))))

    def kept(self, x: Value, keep: Keep) -> Value:
        length = keep.length or x.shape[0] - keep.first
        if length == x.shape[0]:
            return x
        return Value(self.op("Slice", x.name, [keep.first], [keep.first + length], [1]), (length, *x.shape[1:]))

    def head_layer(self, layer: Layer, value: Value) -> Value:
        op, x, shape = self.op, value.name, value.shape
        match layer:
            case Norm():
                return self.kept(Value(self.norm(layer, x), shape), layer.keep)
            case Pool():
                kept = self.kept(value, layer.keep)
                if not layer.mean:
                    return kept
                several = kept.shape[0] > 1
                x = op("ReduceMean", kept.name, axes=[1], keepdims=0) if several else op("Squeeze", kept.name, [1])
                return Value(x, shape[1:])
            case Linear():
                weight, *bias = self.affine(layer)
                x = op("MatMul", x, weight)
                return Value(op("Add", x, *bias) if bias else x, (*shape[:-1], layer.outputs))
            case BatchNorm():
                scale = self.weights[layer.weight] / np.sqrt(self.weights[layer.variance] + layer.epsilon)
                shift = self.weights[layer.bias] - self.weights[layer.mean] * scale
                return Value(op("Add", op("Mul", x, scale), shift), shape)
            case Tanh():
                return Value(op("Tanh", x), shape)
            case Normalize():
                squares = op("Mul", op("ReduceMean", op("Mul", x, x), axes=[-1]), np.float32(shape[-1]))
                return Value(op("Div", x, op("Sqrt", op("Add", squares, np.float32(1e-24)))), shape)
            case Flatten():
                return Value(op("Reshape", x, [-1, math.prod(shape)]), (math.prod(shape),))
        raise TypeError(f"The ONNX graph has no {layer}.")
