"""Runs plain Python on every call of a layer, also under to_static's bytecode mode, which leaves this file alone."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.jit.sot.psdb import breakgraph

core.eval_frame_skip_file_prefix((__file__,))


@paddle.jit.not_to_static
def call_outside_graphs(function: Callable[..., Any], *arguments: Any) -> Any:
    breakgraph()
    translator = core.set_eval_frame(None)
    try:
        return function(*arguments)
    finally:
        core.set_eval_frame(translator)
