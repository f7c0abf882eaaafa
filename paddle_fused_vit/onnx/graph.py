"""The forward pass as an ONNX graph. The residual stream is [batch * tokens, dim], so each linear layer is one Gemm."""

from collections.abc import Sequence

import numpy as np
import onnx

from .. import reference
from ..spec import ALL_TOKENS, Array, Readout, Step, ViT
from .linear import FloatLinear, Int8Linear
from .writer import MICROSOFT, Writer

INPUT, BATCH = "images", "batch"

# erf(x / sqrt(2)) = tanh(x * this polynomial in x^2), constant term first; GELU is then within 4e-6.
_TANH_FIT = (0.797827577, 0.0364699307, -1.25476162e-4, -3.04672057e-5, 1.11263212e-6)


class StandardGraph:
    def __init__(self, vit: ViT, precision: str, batch_size: int | None) -> None:
        self.spec, self.weights = vit
        self.op = Writer()
        self.dtype = np.float16 if precision == "fp16" else np.float32
        self.linear = Int8Linear(self.op) if precision == "int8" else FloatLinear(self.op, self.dtype)
        self.batch_size = batch_size

    def build(self, outputs: dict[str, tuple[int, ...]]) -> onnx.ModelProto:
        """`outputs` has each name with its shape after the batch."""
        spec, op, batch = self.spec, self.op, self.batch_size or BATCH
        readouts = {"tokens": ALL_TOKENS, "features": spec.readout if spec.classifies else spec.output_readout}
        wanted = [readouts.get(name, spec.output_readout) for name in outputs]
        kept = max(first + length if length else spec.tokens for first, length, _ in wanted)
        x = self.embed(op.add_input(INPUT, [batch, spec.in_chans, *spec.img_size]))
        branch = None
        for index in range(spec.depth):
            x, branch = self.block(f"blocks.{index}", x, branch, kept if index == spec.depth - 1 else spec.tokens)
        op.scope = "head"
        assert branch is not None
        x = op("Reshape", op("Add", x, branch), [-1, kept, spec.embed_dim])  # before the norm: see first_tokens
        x = self.norm("norm", x, spec.epsilon) if spec.final_norm else x

        tensors = {"tokens": x}
        if "features" in outputs and spec.classifies:
            tensors["features"] = self.steps(spec.pool, *self.read(x, kept, spec.readout))[0]
        if outputs.keys() - tensors.keys():
            tensors["logits" if spec.classifies else "features"] = self.head(*self.read(x, kept, spec.output_readout))
        if "probabilities" in outputs:
            assert spec.postprocessing is not None
            logits, sigmoid = tensors["logits"], spec.postprocessing.activation == "sigmoid"
            tensors["probabilities"] = op("Sigmoid", logits) if sigmoid else op("Softmax", logits, axis=-1)
        if "tokens" in outputs and tensors.get("features") == x:  # one tensor can't have two names
            tensors["features"] = op("Reshape", x, [-1, kept, spec.embed_dim])
        return op.finish({name: (tensors[name], [batch, *shape]) for name, shape in outputs.items()})

    def embed(self, images: str) -> str:
        spec, op, weights = self.spec, self.op, self.weights
        op.scope = "patch_embed"
        x = op(
            "Conv",
            images,
            weights["patch_embed.proj.weight"],
            kernel_shape=[spec.patch_size] * 2,
            strides=[spec.patch_size] * 2,
        )
        x = op("Transpose", op("Reshape", x, [-1, spec.embed_dim, spec.grid[0] * spec.grid[1]]), perm=[0, 2, 1])
        # What the reference makes of a black image is all that is added: bias, prefix and positions.
        black = np.zeros((1, spec.in_chans, *spec.img_size), np.float32)
        x = op("Add", self.make_room(x, len(spec.prefix_tokens)), reference.embed_without_norm(spec, weights, black))
        x = op("Reshape", x, [-1, spec.embed_dim])
        return x if spec.pre_norm_epsilon is None else self.norm("ln_pre", x, spec.pre_norm_epsilon)

    def make_room(self, patches: str, tokens: int) -> str:
        return self.op("Pad", patches, [0, tokens, 0, 0, 0, 0]) if tokens else patches

    def affine(self, name: str) -> list[Array]:
        return [self.weights[key] for key in (f"{name}.weight", f"{name}.bias") if key in self.weights]

    def norm(self, name: str, x: str, epsilon: float) -> str:
        return self.op("LayerNormalization", x, *self.affine(name), axis=-1, epsilon=float(epsilon))

    def add_and_norm(self, name: str, x: str, branch: str | None) -> tuple[str, str]:
        x = x if branch is None else self.op("Add", x, branch)
        return x, self.norm(name, x, self.spec.epsilon)

    def block(self, name: str, x: str, branch: str | None, kept: int) -> tuple[str, str]:
        """Leaves the first `kept` tokens, as the stream and the branch that is still to be added."""
        weights, linear = self.weights, self.linear
        self.op.scope = f"{name}.attn"
        x, normed = self.add_and_norm(f"{name}.norm1", x, branch)
        mixed = self.attention(f"{name}.attn", linear.from_stream(normed), kept)
        branch = linear.to_stream(
            mixed,
            weights[f"{name}.attn.proj.weight"],
            weights[f"{name}.attn.proj.bias"],
            weights.get(f"{name}.gamma_1"),
        )
        self.op.scope = f"{name}.mlp"
        x, normed = self.add_and_norm(f"{name}.norm2", self.first_tokens(x, kept), branch)
        hidden = self.activated(linear.from_stream(normed), *self.affine(f"{name}.mlp.fc1"))
        return x, linear.to_stream(
            hidden, weights[f"{name}.mlp.fc2.weight"], weights[f"{name}.mlp.fc2.bias"], weights.get(f"{name}.gamma_2")
        )

    def first_tokens(self, x: str, count: int) -> str:
        spec, op = self.spec, self.op
        if count == spec.tokens:
            return x
        # In an int8 graph, OpenVINO moves a norm's scale through a reshape to [batch, tokens, dim] as if
        # the tokens were its channels, and then fails or answers wrongly. With an axis of 1 before them it does not.
        x = op("Slice", op("Reshape", x, [-1, 1, spec.tokens, spec.embed_dim]), [0], [count], [2])
        return op("Reshape", x, [-1, spec.embed_dim])

    def project(self, name: str, x: str, parts: slice) -> str:
        """Some of q, k and v. The scale is folded into q."""
        dim = self.spec.embed_dim
        columns = slice(parts.start * dim, parts.stop * dim)
        scale = np.repeat(np.array([self.spec.scale, 1, 1], np.float32), dim)[columns]
        bias = reference.qkv_bias(self.weights, name)
        return self.linear(
            x, self.weights[f"{name}.qkv.weight"][:, columns] * scale, None if bias is None else bias[columns] * scale
        )

    def score_bias(self, name: str, queries: int) -> Array | None:
        bias = reference.score_bias(self.weights, name)
        return None if bias is None else bias[None, :, :queries].astype(self.dtype)

    def attention(self, name: str, x: str, queries: int) -> str:
        spec, op = self.spec, self.op

        def heads(rows: str, tokens: int, parts: slice) -> list[str]:
            count = parts.stop - parts.start
            y = op("Reshape", self.project(name, rows, parts), [-1, tokens, count * spec.num_heads, spec.head_size])
            y = op("Transpose", y, perm=[0, 2, 1, 3])
            return op.many("Split", [y, [spec.num_heads] * count], count, axis=1) if count > 1 else [y]

        if queries == spec.tokens:
            q, k, v = heads(x, spec.tokens, slice(0, 3))
        else:
            q, k, v = heads(self.first_tokens(x, queries), queries, slice(0, 1)) + heads(x, spec.tokens, slice(1, 3))
        scores = op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2]))
        if (bias := self.score_bias(name, queries)) is not None:
            scores = op("Add", scores, bias)
        mixed = op("MatMul", op("Softmax", scores, axis=-1), v)
        return op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [-1, spec.embed_dim])

    def activated(self, x: str, weight: Array, bias: Array) -> str:
        op, x = self.op, self.linear(x, weight, bias)
        if self.spec.activation == "quick_gelu":
            return op("Mul", x, op("Sigmoid", op("Mul", x, self.dtype(1.702))))
        return op("Mul", op("Mul", x, op("Add", self.erf_of_scaled(x), self.dtype(1))), self.dtype(0.5))

    def erf_of_scaled(self, x: str) -> str:
        return self.op("Erf", self.op("Div", x, self.dtype(np.sqrt(2))))

    def read(self, x: str, kept: int, readout: Readout) -> tuple[str, tuple[int, ...]]:
        """The tensor, and its shape after the batch."""
        length = readout.length or kept - readout.first
        if length < kept:
            x = self.op("Slice", x, [readout.first], [readout.first + length], [1])
        if not readout.is_vector:
            return x, (length, self.spec.embed_dim)
        x = self.op("ReduceMean", x, axes=[1], keepdims=0) if length > 1 else self.op("Squeeze", x, [1])
        return x, (self.spec.embed_dim,)

    def head(self, x: str, shape: tuple[int, ...]) -> str:
        spec, op = self.spec, self.op
        x, shape = self.steps(spec.pool, x, shape)
        if spec.distilled:
            (first, _), (second, shape) = (
                self.steps(steps, op("Gather", x, np.int64(token), axis=1), shape[1:])
                for token, steps in enumerate((spec.head, spec.head_dist))
            )
            x = op("Mul", op("Add", first, second), np.float32(0.5))
        else:
            x, shape = self.steps(spec.head, x, shape)
        if spec.project:
            x, shape = op("MatMul", x, self.weights["proj"]), (*shape[:-1], spec.proj_dim)
        return self.steps(spec.neck, x, shape)[0]

    def steps(self, steps: Sequence[Step], x: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
        op = self.op
        for step in steps:
            match step.op:
                case "linear":
                    weight, *bias = self.affine(step.name)
                    x, shape = op("MatMul", x, weight), (*shape[:-1], step.outputs)
                    x = op("Add", x, *bias) if bias else x
                case "layer_norm":
                    x = self.norm(step.name, x, step.epsilon)
                case "batch_norm":
                    scale, shift = reference.batch_norm_terms(self.weights, step)
                    x = op("Add", op("Mul", x, scale), shift)
                case "tanh":
                    x = op("Tanh", x)
                case "normalize":
                    squares = op("Mul", op("ReduceMean", op("Mul", x, x), axes=[-1]), np.float32(shape[-1]))
                    x = op("Div", x, op("Sqrt", op("Add", squares, np.float32(1e-24))))
                case "flatten":
                    shape = (int(np.prod(shape)),)
                    x = op("Reshape", x, [-1, *shape])
                case "first":
                    x, shape = op("Gather", x, np.int64(0), axis=1), shape[1:]
                case "mean":
                    x, shape = op("ReduceMean", x, axes=[1], keepdims=0), shape[1:]
        return x, shape


class OnnxRuntimeGraph(StandardGraph):
    """With the fused operators that ONNX Runtime's optimiser does not reach by itself."""

    def add_and_norm(self, name: str, x: str, branch: str | None) -> tuple[str, str]:
        if branch is None:
            return super().add_and_norm(name, x, branch)
        inputs = [x, branch, *self.affine(name)]
        normed, _, _, total = self.op.many(
            "SkipLayerNormalization", inputs, 4, domain=MICROSOFT, epsilon=float(self.spec.epsilon)
        )
        self.op.model.graph.node[-1].output[1:3] = ["", ""]  # the mean and deviation, for training
        return total, normed

    def attention(self, name: str, x: str, queries: int) -> str:
        spec, op = self.spec, self.op
        sources = [(self.first_tokens(x, queries), queries), (x, spec.tokens), (x, spec.tokens)]
        inputs: list[str | Array] = [
            op("Reshape", self.project(name, rows, slice(part, part + 1)), [-1, tokens, spec.embed_dim])
            for part, (rows, tokens) in enumerate(sources)
        ]
        if (bias := self.score_bias(name, queries)) is not None:
            inputs += ["", "", bias]
        mixed = op("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=spec.num_heads, scale=1.0)
        return op("Reshape", mixed, [-1, spec.embed_dim])

    def activated(self, x: str, weight: Array, bias: Array) -> str:
        if self.spec.activation != "gelu":
            return super().activated(x, weight, bias)
        return self.op("BiasGelu", self.linear(x, weight, None), bias.astype(self.dtype), domain=MICROSOFT)


class MinimalGraph(StandardGraph):
    """For miniONNXRuntime, which has neither Pad nor Erf, and no norm without a bias."""

    def norm(self, name: str, x: str, epsilon: float) -> str:
        weight = self.weights[f"{name}.weight"]
        bias = self.weights.get(f"{name}.bias", np.zeros_like(weight))
        return self.op("LayerNormalization", x, weight, bias, axis=-1, epsilon=float(epsilon))

    def make_room(self, patches: str, tokens: int) -> str:
        room = np.zeros((self.batch_size or 1, tokens, self.spec.embed_dim), np.float32)
        return self.op("Concat", room, patches, axis=1) if tokens else patches

    def erf_of_scaled(self, x: str) -> str:
        op, square = self.op, self.op("Mul", x, x)
        polynomial = op("Mul", square, np.float32(_TANH_FIT[-1]))
        for coefficient in _TANH_FIT[-2:0:-1]:
            polynomial = op("Mul", op("Add", polynomial, np.float32(coefficient)), square)
        return op("Tanh", op("Mul", op("Add", polynomial, np.float32(_TANH_FIT[0])), x))


GRAPHS = {"standard": StandardGraph, "onnxruntime": OnnxRuntimeGraph, "minimal": MinimalGraph}
