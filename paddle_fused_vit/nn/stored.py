"""What a traced graph holds in the place of a layer's float weights, when the precision is quantised."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import paddle

from ..model.arrays import Array
from ..model.layers import Attention, Ffn, matrices_of, weights_of, with_codes
from ..native.runner import balanced, quantize, without_position_biases
from . import glue
from .custody import Custody, Slot, Table
from .devices import on_device_of

STORED = "_stored_"  # starts the names of the StoredWeights among a block's sublayers
_numbers = count()


def _key(name: str) -> str:
    return name.replace(".", "_")


class QuantizedTable(Table):
    """One layer's codes, scales and balanced vectors, which follow its float weights."""

    def __init__(self, layer: Attention | Ffn, slots: Mapping[str, Slot], precision: str) -> None:
        super().__init__()
        self.precision = precision
        self._layer, self._names = layer, weights_of(without_position_biases(layer))
        self._floats = Custody(slots[name] for name in self._names)
        self._made_from: object = None
        self._current = False  # whether the last refresh ran to its end

    def refresh(self) -> None:
        if self._current and self._floats.untouched:
            return
        if not self._floats.slots[0].peek()._is_initialized():
            return  # after drop_float_weights(), which the op reports
        with paddle.base.dygraph.guard(), paddle.no_grad():
            self._current = False
            self._floats.seal()
            floats = self._floats.peek()
            checksums = glue.run_on_list("fused_vit_checksums", floats)
            state = checksums, [(weight.dtype, weight.shape, str(weight.place)) for weight in floats]
            if self._made_from != state:
                with on_device_of(floats[0]):
                    self._quantize(floats)
                self._made_from = state
            self._current = True

    def _quantize(self, floats: list[paddle.Tensor]) -> None:
        arrays = {str(name): weight.astype("float32").numpy() for name, weight in zip(self._names, floats, strict=True)}
        arrays = balanced(self._layer, arrays)
        for matrix in matrices_of(self._layer).values():
            arrays[matrix.weight], arrays[f"{matrix.weight}_scale"] = quantize(arrays[matrix.weight], self.precision)
        for name, array in arrays.items():
            self._store(name, array, floats[0].place)

    def _store(self, name: str, array: Array, place: paddle.base.core.Place) -> None:
        tensor = paddle.to_tensor(array, place=place)
        if _key(name) in self:
            tensor._share_underline_tensor_to(self[_key(name)])  # the graph holds that object
        else:
            # A graph tells tensors apart by name, and Paddle's own numbering starts again under each guard.
            tensor.name, tensor.persistable = f"fused_vit_stored_{next(_numbers)}", True
            self[_key(name)] = tensor


class StoredWeights(paddle.nn.Layer):
    """Its buffers are not in the state dict, but jit.save finds them."""

    def __init__(self, table: QuantizedTable | None = None) -> None:
        super().__init__()
        self.table = table
        if table is not None:
            table.refresh()
            self._buffers = table
            self._non_persistable_buffer_names_set.update(table)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is empty, since the table serves the original's graphs."""
        return StoredWeights, ()

    def _apply(self, *args: object, **kwargs: object) -> None:
        """Layer.to() would cast the codes. They follow the float weights to their device instead."""


def stored_weights(
    sublayers: dict[str, paddle.nn.Layer], layer: Attention | Ffn, slots: Mapping[str, Slot], precision: str
) -> dict[str, paddle.Tensor]:
    """What the op takes for with_codes(layer), but for position biases. They are kept among its block's `sublayers`."""
    key = STORED + type(layer).__name__.lower()
    table = sublayers[key].table if key in sublayers else None
    if table is None or table.precision != precision:
        table = QuantizedTable(layer, slots, precision)
        sublayers[key] = StoredWeights(table)
    table.refresh()
    return {name: table[_key(name)] for name in weights_of(with_codes(without_position_biases(layer)))}
