"""Refuses Paddle Inference's Half and Bfloat16 for a saved model that was fused in another precision.

Its pass knows no 16-bit kernel of a custom op. So it casts the op's weights and scales to 16 bits and back to
float32, which the op can't see: it would run as slowly as before, on rounded values.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle.inference import Config, PrecisionType
from wrapt import wrap_function_wrapper

_MODES = {"fp16": PrecisionType.Half, "bf16": PrecisionType.Bfloat16}
_PROGRAM = re.compile(rb'"(format=\d+ [^"]*?\bprecision=(\w+)[^"]*)"')
_HAS_PRODUCTS = re.compile(rb"layer=(embed|attention|ffn)|op=(encoder|qkv_attention|ffn)")  # in formats 2 and 1


def _saved_precisions(config: Config) -> set[str]:
    """Of the fused ops in the config's model, if it has one yet. A lone norm has no precision to choose."""
    if config.model_from_memory() or (path := Path(config.prog_file())).suffix != ".json" or not path.is_file():
        return set()
    graph = path.read_bytes()
    programs = _PROGRAM.findall(graph) if b"fused_vit_" in graph else []
    return {precision.decode() for text, precision in programs if _HAS_PRODUCTS.search(text)}


def _check(config: Config, wanted: str | None) -> None:
    if wanted and (others := _saved_precisions(config) - {wanted}):
        raise ValueError(
            f"PrecisionType.{_MODES[wanted].name} needs a model that was fused in {wanted}, but {config.prog_file()} "
            f"was in {' and '.join(sorted(others))}: Paddle would round its weights, and it would run no faster. "
            f'Save it again from fuse or load with precision="{wanted}", '
            "or pass PrecisionType.Float32 to run it as it was saved."
        )


def _asked_for(config: Config) -> str | None:
    """A config has no getter for it."""
    row = re.search(r"mixed_precision_mode\W+(fp16|bf16)", config.summary()) if config.use_gpu() else None
    return row[1] if row else None


def _enable_use_gpu(enable: Callable[..., None], config: Config, args: Any, kwargs: Any) -> None:
    mode = args[2] if len(args) > 2 else kwargs.get("precision_mode")
    _check(config, next((name for name in _MODES if _MODES[name] == mode), None))
    enable(*args, **kwargs)


def _set_model(set_model: Callable[..., None], config: Config, args: Any, kwargs: Any) -> None:
    set_model(*args, **kwargs)
    _check(config, _asked_for(config))


def _create_predictor(create: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if args and isinstance(args[0], Config):
        _check(args[0], _asked_for(args[0]))
    return create(*args, **kwargs)


def install() -> None:
    """Wrapping create_predictor alone would miss the scripts that have already imported it by name."""
    wrap_function_wrapper(Config, "enable_use_gpu", _enable_use_gpu)
    wrap_function_wrapper(Config, "set_model", _set_model)
    wrap_function_wrapper(Config, "set_prog_file", _set_model)
    wrap_function_wrapper(paddle.inference, "create_predictor", _create_predictor)
