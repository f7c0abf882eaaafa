"""Shows the encoder as one row of paddle.summary, whose hooks on its parts would never run."""

from typing import Any

from paddle import Tensor, nn


class FusedEncoder(nn.Layer):
    """Its name is the row's."""


def is_summary_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "paddle.hapi.model_summary"


def is_wanted(part: nn.Layer) -> bool:
    """A part of the encoder takes no other hook."""
    return bool(part._forward_post_hooks)


def report(parts: list[nn.Layer], images: Tensor, tokens: Tensor) -> None:
    row = FusedEncoder()
    for index, parameter in enumerate(parameter for part in parts for parameter in part.parameters()):
        row._parameters[f"parameter_{index}"] = parameter  # add_parameter refuses those of a graph
    for hook in parts[0]._forward_post_hooks.values():
        hook(row, (images,), tokens)
