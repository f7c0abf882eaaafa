"""Runs the stock ops around ours, such as casts and the head, on the GPU that has the weights.

Paddle launches an eager op on its current GPU, whichever one holds the tensors.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import paddle
from paddle.base import framework
from paddle.base.dygraph.base import in_sot_simulation_mode

# The current device is one for all threads, so no model may switch it back while another needs it.
_lock = threading.RLock()


@cache
def _has_several_gpus() -> bool:
    return bool(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 1)


def _must_choose_gpu() -> bool:
    """A graph runs on the current device as a whole, and our op refuses an input on another GPU."""
    return not in_sot_simulation_mode() and paddle.in_dynamic_mode() and _has_several_gpus()


def gpu_of(tensor: paddle.Tensor) -> int:
    """-1 if it is on none."""
    return tensor.place.gpu_device_id() if tensor._is_initialized() and tensor.place.is_gpu_place() else -1


def _make_current(gpu: int) -> AbstractContextManager[None]:
    """Not with a tensor's own place: Paddle takes a plain Place to mean the default GPU."""
    return framework._dygraph_place_guard(paddle.CUDAPlace(gpu))


@contextmanager
def on_device_of(weight: paddle.Tensor) -> Iterator[None]:
    if not _must_choose_gpu() or (gpu := gpu_of(weight)) < 0:
        yield
        return
    with _lock, _make_current(gpu):
        yield


def _call_on_device_of(weight: paddle.Tensor, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with on_device_of(weight):
        return function(*arguments)


def on_own_device(layer: Any, method: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it on the device of `layer._any_weight()`. to_static can follow this, but no decorator or `with`."""
    if _must_choose_gpu():
        return _call_on_device_of(layer._any_weight(), method, arguments)
    return method(*arguments)
