"""What a traced graph holds in the place of float weights, when the precision is quantised."""

from collections.abc import Mapping
from functools import partial

import paddle
from paddle import Tensor

from ..native.runner import quantize
from ..spec import is_block_matrix
from . import watch


def _quantized(weight: Tensor, precision: str) -> list[Tensor]:
    return [
        paddle.to_tensor(array, place=weight.place) for array in quantize(weight.astype("float32").numpy(), precision)
    ]


def _refresh(stored: list[Tensor], precision: str, weight: Tensor) -> None:
    for tensor, values in zip(stored, _quantized(weight, precision), strict=True):
        tensor.copy_(values, True)


class StoredWeights(paddle.nn.Layer):
    """Its buffers are not in the state dict, but jit.save finds them. They follow set_value."""

    def update(self, weights: Mapping[str, Tensor], precision: str) -> dict[str, Tensor]:
        """All that the op takes, with each matrix as its codes and scales."""
        arguments = dict(weights)
        with paddle.base.dygraph.guard(), paddle.no_grad():
            for name in filter(is_block_matrix, weights):
                keys = [f"{name}_{precision}_{part}".replace(".", "_") for part in ("codes", "scales")]
                if keys[0] in self._buffers:
                    _refresh([self._buffers[key] for key in keys], precision, weights[name])
                else:
                    for key, tensor in zip(keys, _quantized(weights[name], precision), strict=True):
                        tensor.persistable = True
                        self.register_buffer(key, tensor, persistable=False)
                stored = [self._buffers[key] for key in keys]
                watch.watch(stored)
                watch.after_each_write(weights[name], partial(_refresh, stored, precision))
                arguments[name], arguments[f"{name}_scale"] = stored
        return arguments
