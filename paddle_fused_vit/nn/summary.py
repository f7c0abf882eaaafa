"""Shows the encoder as one row of paddle.summary, whose hooks on its parts would never run."""

from typing import Any

from paddle import Tensor, nn


class FusedEncoder(nn.Layer):
    """Its name is the row's."""


def is_summary_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "paddle.hapi.model_summary"


def report(parts: list[nn.Layer], images: Tensor, tokens: Tensor) -> None:
    row = FusedEncoder()
    for index, parameter in enumerate(parameter for part in parts for parameter in part.parameters()):
        row.add_parameter(f"parameter_{index}", parameter)
    for hook in parts[0]._forward_post_hooks.values():
        hook(row, (images,), tokens)
