"""What a traced graph holds in the place of the blocks' float weights, when the precision is quantised."""

from collections.abc import Mapping
from itertools import groupby

import paddle

from ..native.runner import balanced, quantize
from ..spec import Array, is_block_matrix
from . import glue
from .custody import Custody, Slot, Table


def _block_of(name: str) -> str:
    """ "blocks.3." for its weights that balancing or rounding changes; otherwise empty."""
    parts = name.split(".")
    return f"blocks.{parts[1]}." if parts[0] == "blocks" and "relative_position" not in name else ""


def _key(name: str) -> str:
    return name.replace(".", "_")


class QuantizedTable(Table):
    """Codes, scales and balanced vectors, which follow the float weights."""

    def __init__(self, slots: Mapping[str, Slot], precision: str, heads: int) -> None:
        super().__init__()
        self._names = sorted(filter(_block_of, slots), key=_block_of)
        self._floats = Custody(slots[name] for name in self._names)
        self._precision, self._heads = precision, heads
        self._made_from: dict[str, object] = {}  # by block
        self._current = False  # whether the last refresh ran to its end

    def refresh(self) -> None:
        if self._current and self._floats.untouched:
            return
        if not self._floats.slots[0].peek()._is_initialized():
            return  # after drop_float_weights(), which the op reports
        with paddle.base.dygraph.guard(), paddle.no_grad():
            self._current = False
            self._floats.seal()
            floats = dict(zip(self._names, self._floats.peek(), strict=True))
            checksums = dict(zip(floats, glue.run_on_list("fused_vit_checksums", list(floats.values())), strict=True))
            for block, group in groupby(floats, _block_of):
                weights = {name: floats[name] for name in group}
                state = [(checksums[name], w.dtype, w.shape, str(w.place)) for name, w in weights.items()]
                if self._made_from.get(block) != state:
                    self._quantize(block, weights)
                    self._made_from[block] = state
            self._current = True

    def _quantize(self, block: str, weights: Mapping[str, paddle.Tensor]) -> None:
        arrays = {name.removeprefix(block): weight.astype("float32").numpy() for name, weight in weights.items()}
        for part, array in balanced(arrays, self._heads).items():
            name = block + part
            if is_block_matrix(name):
                array, scales = quantize(array, self._precision)
                self._store(f"{name}_scale", scales, weights[name].place)
            self._store(name, array, weights[name].place)

    def _store(self, name: str, array: Array, place: paddle.base.core.Place) -> None:
        tensor = paddle.to_tensor(array, place=place)
        if _key(name) in self:
            tensor._share_underline_tensor_to(self[_key(name)])  # the graph holds that object
        else:
            tensor.persistable = True
            self[_key(name)] = tensor


class StoredWeights(paddle.nn.Layer):
    """Its buffers are not in the state dict, but jit.save finds them."""

    def __init__(self, slots: Mapping[str, Slot], precision: str, heads: int) -> None:
        super().__init__()
        self.table = self._buffers = QuantizedTable(slots, precision, heads)
        self.table.refresh()
        self._non_persistable_buffer_names_set.update(self.table)

    def _apply(self, *args: object, **kwargs: object) -> None:
        """Layer.to() would cast the codes. They follow the float weights to their device instead."""

    def arguments(self, weights: Mapping[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
        """All that the op takes, with each matrix as its codes and scales."""
        self.table.refresh()
        names = [*weights, *(f"{name}_scale" for name in filter(is_block_matrix, weights))]
        return {name: self.table[_key(name)] if _block_of(name) else weights[name] for name in names}
