"""The Paddle layers and ops. Nothing else in the package imports Paddle when it is loaded."""

from importlib.util import find_spec

if find_spec("paddle") is None:
    raise ModuleNotFoundError(
        "The fused layers need PaddlePaddle 3.0 or newer: pip install paddlepaddle", name="paddle"
    )
