"""The encoder's kernels, one at a time. Weights are laid out as in paddle.nn: [inputs, outputs].

Weights are packed on first use and the packed copy is kept while they live, so pass the same
tensors on each call. Inference only: backward() through these raises.
"""

from paddle import Tensor, float32

from ..description import describe
from .custom_ops import cast, check_input, stage

__all__ = ["ffn", "layer_norm", "qkv_attention"]


def _run(op: str, x: Tensor, precision: str, weights: dict[str, Tensor | None], **options: object) -> Tensor:
    check_input(x)
    given = {name: weight for name, weight in weights.items() if weight is not None}
    out = stage(cast(x, float32), list(given.values()), describe(op, precision, given, **options))
    return cast(out, x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    """nn.LayerNorm over the last axis."""
    return _run("layer_norm", x, "fp32", {"norm.weight": weight, "norm.bias": bias}, epsilon=epsilon)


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
    if scale is None:
        scale = (max(num_heads, 1) / max(qkv_weight.shape[0], 1)) ** 0.5
    options = {"heads": num_heads, "scale": scale, "epsilon": epsilon, "residual": int(residual)}
    return _run("qkv_attention", x, precision, weights, **options)


def ffn(
    x: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor | None,
    fc2_weight: Tensor,
    fc2_bias: Tensor | None,
    *,
    activation: str = "gelu",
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
    options = {"activation": activation, "epsilon": epsilon, "residual": int(residual)}
    return _run("ffn", x, precision, weights, **options)
