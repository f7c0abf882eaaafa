"""Shows what runs as one op as one row of paddle.summary, whose hooks on its parts would never run."""

from collections.abc import Iterable
from typing import Any

from paddle import Tensor, nn


class FusedEncoder(nn.Layer):
    """Its name is the row's."""


def is_summary_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "paddle.hapi.model_summary"


def report(hooks: Iterable[Any], parts: Iterable[nn.Layer], x: Tensor, result: Tensor) -> None:
    for hook in hooks:
        row = FusedEncoder()
        for index, parameter in enumerate(parameter for part in parts for parameter in part.parameters()):
            row._parameters[f"parameter_{index}"] = parameter  # add_parameter refuses those of a graph
        hook(row, (x,), result)
