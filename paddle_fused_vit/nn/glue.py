"""Registers the custom ops with Paddle, and calls their library's own functions."""

import ctypes
import threading
import uuid
import weakref

import paddle

from . import op_cache

_lock = threading.Lock()
_library: ctypes.CDLL | None = None


def load() -> None:
    global _library
    with _lock:
        if _library is not None:
            return
        if paddle.version.major in ("1", "2"):
            raise RuntimeError(f"The fused ops need Paddle 3.0 or newer, but this is {paddle.__version__}.")
        path, library = op_cache.open_library()
        library.fused_vit_forget.argtypes = library.fused_vit_unseal.argtypes = [ctypes.c_void_p]
        library.fused_vit_pin.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
        paddle.base.core.load_op_meta_info_and_register_op(str(path))
        _library = library


def forget(address: int) -> None:
    """Drops whatever was packed from the weight at this address."""
    if _library is not None:
        _library.fused_vit_forget(address)


def unseal(address: int) -> None:
    assert _library is not None
    _library.fused_vit_unseal(address)


def set_in_predictor(inside: bool) -> None:
    assert _library is not None
    _library.fused_vit_set_in_predictor(inside)


def run_on_list(op: str, tensors: list[paddle.Tensor]) -> list[int]:
    """fused_vit_seal or fused_vit_checksums, in eager mode."""
    load()
    with paddle.no_grad():
        return list(paddle._C_ops._run_custom_op(op, tensors)[0].tolist())


class Pin:
    """Keeps what was packed from the weight at this address, as long as this lives. `name` runs it."""

    def __init__(self, address: int) -> None:
        assert _library is not None
        self.name = f"pinned={uuid.uuid4().hex}"
        _library.fused_vit_pin(address, self.name.encode())
        weakref.finalize(self, _library.fused_vit_unpin, self.name.encode()).atexit = False
