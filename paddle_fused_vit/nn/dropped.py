"""Weights whose memory drop_float_weights() has freed."""

from typing import Any, NoReturn

import paddle

from .custody import Custody, Table


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "After drop_float_weights() a model can only be called. To change, copy, move or save it, load it again."
    )


def drop(tensor: paddle.Tensor) -> None:
    vars(tensor).update(set_value=refuse, copy_=refuse)
    tensor._clear_data()


class Anchor(Table):
    """The one tensor that the op gets in their place. It tells the device and the dtype."""

    def __init__(self, like: paddle.Tensor, dropped: Custody) -> None:
        super().__init__({"anchor": paddle.zeros([1], like.dtype).to(like.place)})
        self._dropped = dropped

    def refresh(self) -> None:
        """Any write has to give its weight memory again, and the packed copy can't follow it."""
        if any(tensor._is_initialized() for tensor in self._dropped.peek()):
            refuse()
