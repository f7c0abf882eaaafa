"""Weights whose memory drop_float_weights() has freed."""

from typing import Any, NoReturn

import paddle

from . import glue
from .custody import Custody, Table


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "After drop_float_weights() a model can only be called. To change, copy, move or save it, load it again."
    )


class _Anchor(Table):
    """The one tensor that the op gets in their place. It tells the device and the dtype."""

    def __init__(self, like: paddle.Tensor, dropped: Custody) -> None:
        super().__init__({"anchor": paddle.zeros([1], like.dtype).to(like.place)})
        self._dropped = dropped

    def refresh(self) -> None:
        """Any write has to give its weight memory again, and the packed copy can't follow it."""
        if any(tensor._is_initialized() for tensor in self._dropped.peek()):
            refuse()


class Dropped:
    """Frees some weights, and keeps what was last packed from them under `name`."""

    def __init__(self, weight_names: list[str], weights: Custody) -> None:
        matrix = weights.peek()[weight_names.index("patch_embed.proj.weight")]
        self._pin, self._anchor = glue.Pin(matrix.data_ptr()), _Anchor(matrix, weights)
        self.name, self.weight_names = self._pin.name, weight_names
        for table, key in weights.slots:
            vars(table[key]).update(set_value=refuse, copy_=refuse)
            table[key]._clear_data()

    def anchor(self) -> paddle.Tensor:
        self._anchor.refresh()
        return self._anchor["anchor"]
