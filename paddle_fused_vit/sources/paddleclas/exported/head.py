"""What follows the blocks of an exported graph."""

from dataclasses import replace

import numpy as np

from ....model.head import HeadLayer, Readout
from ....model.spec import ViTSpec
from .cursor import Cursor, decimal


def _read_final_norm(ops: Cursor, spec: ViTSpec) -> ViTSpec:
    """The encoder's own is one with the blocks' epsilon that comes before any sum of tokens."""
    is_next = ops.next_is("layer_norm") and decimal(ops.left[0].attributes["epsilon"]) == spec.epsilon
    if not is_next or spec.final_norm or spec.readout.mean or spec.neck:
        return spec
    ops.layer_norm("norm")
    return replace(spec, final_norm=True)


def _read_linear(ops: Cursor, name: str) -> HeadLayer:
    weight, bias = ops.linear()
    ops.store(name, weight, bias)
    return HeadLayer("linear", name, weight.shape[0], weight.shape[1], bias is not None)


def _read_distilled_heads(ops: Cursor, spec: ViTSpec) -> ViTSpec:
    """Each of the two prefix tokens through its own head, and the mean of both."""
    heads: list[tuple[HeadLayer, ...]] = []
    while not ops.next_is("add", joins_two=True):
        if ops.next_is("matmul", "linear_v2") and len(heads) < 2:
            heads.append((_read_linear(ops, ("head", "head_dist")[len(heads)]),))
        else:
            ops.token_slice()
    ops.take("add", joins_two=True)
    ops.factor() if ops.next_is("scale") else ops.take("divide")
    head, head_dist = [*heads, (), ()][:2]
    return replace(spec, readout=Readout(0, 2), head=head, head_dist=head_dist)


def _read_layer(ops: Cursor, name: str) -> HeadLayer:
    if ops.next_is("matmul", "linear_v2"):
        return _read_linear(ops, name)
    if ops.next_is("layer_norm"):
        epsilon = ops.layer_norm(name)
        return HeadLayer("layer_norm", name, outputs=len(ops.weights[f"{name}.weight"]), epsilon=epsilon)
    if ops.next_is("batch_norm"):
        op = ops.take("batch_norm")
        _, mean, variance, weight, bias = op.operands
        ops.store(name, np.ones_like(mean) if weight is None else weight, bias)
        ops.weights |= {f"{name}._mean": mean, f"{name}._variance": variance}
        return HeadLayer("batch_norm", name, outputs=len(mean), epsilon=decimal(op.attributes["epsilon"]))
    if ops.next_is("p_norm"):
        ops.take("p_norm")
        if ops.next_is("maximum", "clip"):
            ops.take("maximum", "clip")
        ops.take("divide", joins_two=True)
        return HeadLayer("normalize", name)
    if ops.next_is("tanh"):
        return HeadLayer(ops.take("tanh").kind, name)  # type: ignore[arg-type]
    ops.refuse("only Paddle can run a head with this op", ops.left[0])


def read_head(ops: Cursor, spec: ViTSpec) -> ViTSpec:
    """All that follows the blocks, as a readout and a neck. Tokens are picked and averaged as early as is exact."""
    spec = _read_final_norm(ops, spec)
    if spec.distilled:
        spec = _read_distilled_heads(ops, spec)
    is_vector = spec.distilled or spec.readout.is_vector
    while ops.left:
        tokens = range(spec.tokens)[spec.readout.first :][: spec.readout.length or None]
        name = f"neck.{len(spec.neck)}"
        if ops.next_is("slice") and not is_vector:
            start, end, is_vector = ops.token_slice()
            if not (kept := tokens[start:end]):
                ops.refuse("it keeps no token")
            spec = replace(
                spec, readout=Readout(kept[0], 0 if len(kept) > 1 and kept[-1] == spec.tokens - 1 else len(kept))
            )
        elif ops.next_is("mean") and not is_vector:
            ops.take("mean")
            is_vector = True
            if len(tokens) == 1 or all(layer.op == "linear" for layer in spec.neck):
                spec = replace(spec, readout=spec.readout._replace(mean=len(tokens) > 1))
            else:
                spec = replace(spec, neck=(*spec.neck, HeadLayer("mean", name)))
        else:
            layer = _read_layer(ops, name)
            width = next((earlier.outputs for earlier in reversed(spec.neck) if earlier.outputs), spec.embed_dim)
            if not is_vector and (layer.inputs or layer.outputs) == len(tokens) * width:
                spec, is_vector = replace(spec, neck=(*spec.neck, HeadLayer("flatten", f"{name}_input"))), True
            spec = replace(spec, neck=(*spec.neck, layer))
        spec = _read_final_norm(ops, spec)
    return spec
