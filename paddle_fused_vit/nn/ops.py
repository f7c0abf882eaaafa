"""The encoder's kernels, one at a time. Weights are laid out as in paddle.nn: [inputs, outputs].

Weights are packed on first use and the packed copy is kept while they live, so pass the same
tensors on each call. Inference only: backward() through these raises.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from paddle import Tensor, float32

from ..model.layers import Attention, Ffn, Layer, Linear, Norm, Output
from ..model.program import to_text
from . import glue
from .custom_ops import cast, check_input, run_program, untraced
from .devices import on_device_of

__all__ = ["ffn", "layer_norm", "qkv_attention"]

_to_text = lru_cache(256)(to_text)


def _size(weight: Tensor, axis: int) -> int:
    """The core says what is wrong with a weight that lacks the axis."""
    return max(weight.shape[axis], 1) if axis < weight.ndim else 1


def _norm(name: str, dim: int, epsilon: float, weight: Tensor | None, bias: Tensor | None) -> Norm | None:
    return None if weight is None else Norm.named(name, dim, epsilon, bias is not None)


def _run(layer: Layer, x: Tensor, precision: str, weights: Mapping[str, Tensor | None]) -> Tensor:
    check_input(x)
    glue.load()
    given = {name: weight for name, weight in weights.items() if weight is not None}
    text = _to_text((layer, Output()), precision, tuple(given))
    with on_device_of(next(iter(given.values()), x)):
        return cast(run_program(text, cast(x, float32), list(given.values()), list(x.shape)), x.dtype)


@untraced
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    """nn.LayerNorm over the last axis."""
    layer = Norm.named("norm", _size(weight, 0), epsilon, bias is not None)
    return _run(layer, x, "fp32", {"norm.weight": weight, "norm.bias": bias})


@untraced
def qkv_attention(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    proj_weight: Tensor,
    proj_bias: Tensor | None,
    num_heads: int,
    scale: float | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    epsilon: float = 1e-5,
    residual: bool = False,
    precision: str = "auto",
) -> Tensor:
    """PaddleClas's Attention on [batch, tokens, dim]: QKV projection, attention, output projection.

    With `norm_weight` and `residual` it is the first half of a block: x + attention(norm(x)).
    """
    weights = {
        "norm1.weight": norm_weight,
        "norm1.bias": norm_bias,
        "attn.qkv.weight": qkv_weight,
        "attn.qkv.bias": qkv_bias,
        "attn.proj.weight": proj_weight,
        "attn.proj.bias": proj_bias,
    }
    dim = _size(qkv_weight, 0)
    layer = Attention(
        dim=dim,
        heads=num_heads,
        scale=(max(num_heads, 1) / dim) ** 0.5 if scale is None else float(scale),
        residual=bool(residual),
        norm=_norm("norm1", dim, epsilon, norm_weight, norm_bias),
        qkv=Linear.named("attn.qkv", dim, 3 * dim, qkv_bias is not None),
        projection=Linear.named("attn.proj", dim, dim, proj_bias is not None),
    )
    return _run(layer, x, precision, weights)


@untraced
def ffn(
    x: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor | None,
    fc2_weight: Tensor,
    fc2_bias: Tensor | None,
    *,
    activation: Literal["gelu", "quick_gelu"] = "gelu",
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    epsilon: float = 1e-5,
    residual: bool = False,
    precision: str = "auto",
) -> Tensor:
    """PaddleClas's Mlp on [..., dim], with "gelu" (the erf form) or "quick_gelu".

    With `norm_weight` and `residual` it is the second half of a block: x + mlp(norm(x)).
    """
    weights = {
        "norm2.weight": norm_weight,
        "norm2.bias": norm_bias,
        "mlp.fc1.weight": fc1_weight,
        "mlp.fc1.bias": fc1_bias,
        "mlp.fc2.weight": fc2_weight,
        "mlp.fc2.bias": fc2_bias,
    }
    dim, hidden = _size(fc1_weight, 0), _size(fc1_weight, 1)
    layer = Ffn(
        dim=dim,
        hidden=hidden,
        activation=activation,
        residual=bool(residual),
        norm=_norm("norm2", dim, epsilon, norm_weight, norm_bias),
        fc1=Linear.named("mlp.fc1", dim, hidden, fc1_bias is not None),
        fc2=Linear.named("mlp.fc2", hidden, dim, fc2_bias is not None),
    )
    return _run(layer, x, precision, weights)
