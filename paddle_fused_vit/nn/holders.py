"""Layers that only give the encoder's weights their stock names. None of them is ever called."""

from collections.abc import Iterator
from typing import Any, NoReturn

import paddle

from ..spec import INDEX_SUFFIX
from .custody import Slot, take_over
from .summary import is_summary_hook


def refuse_change(what: str) -> NoReturn:
    raise TypeError(
        f"The fused encoder runs as one op, so {what}. Change the stock model and fuse it again, "
        "or read its result with forward_tokens."
    )


class Holder(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        take_over(self)

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_change("its parts can't be called")

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_change("a hook on one of its parts would never run")

    def register_forward_post_hook(self, hook: Any, *args: Any, **kwargs: Any) -> Any:
        register = super().register_forward_post_hook if is_summary_hook(hook) else self.register_forward_pre_hook
        return register(hook, *args, **kwargs)

    def freeze(self) -> None:
        self._frozen = True

    def _refuse_if_frozen(self, name: str) -> None:
        if vars(self).get("_frozen"):
            refuse_change(f"{name} can't be added, replaced or removed")

    def __setattr__(self, name: str, value: Any) -> None:
        """A weight can be swapped for another, and Paddle keeps its own notes."""
        swaps_weight = value is not None and any(
            name in vars(self).get(table, ()) for table in ("_parameters", "_buffers")
        )
        if not (swaps_weight or name == "training" or (name.startswith("_") and name != "_epsilon")):
            self._refuse_if_frozen(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_if_frozen(name)
        super().__delattr__(name)

    def add_sublayer(self, name: str, sublayer: paddle.nn.Layer) -> paddle.nn.Layer:
        self._refuse_if_frozen(name)
        return super().add_sublayer(name, sublayer)

    def add_parameter(self, name: str, parameter: paddle.Tensor) -> paddle.Tensor:
        if name not in self._parameters:
            self._refuse_if_frozen(name)
        return super().add_parameter(name, parameter)

    def _apply(self, func: Any, *args: Any, **kwargs: Any) -> None:
        # Layer.to(dtype) would cast the integer index too, and round it.
        def keep_integers(tensor: paddle.Tensor, device: Any, dtype: Any, blocking: Any) -> Any:
            return func(tensor, device, None if tensor.dtype == paddle.int64 else dtype, blocking)

        super()._apply(keep_integers, *args, **kwargs)


class HolderList(Holder):
    def __len__(self) -> int:
        return len(self._sub_layers)

    def __iter__(self) -> Iterator[paddle.nn.Layer]:
        return iter(self._sub_layers.values())

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]


def hold(root: paddle.nn.Layer, name: str, tensor: paddle.Tensor) -> Slot:
    """Files a tensor under its dotted name."""
    *path, key = name.split(".")
    layer = root
    for part in path:
        if part not in layer._sub_layers:
            layer.add_sublayer(part, HolderList() if part == "blocks" else Holder())
        layer = layer._sub_layers[part]
    if key == INDEX_SUFFIX:
        layer.register_buffer(key, tensor)
        return Slot(layer._buffers, key)
    layer.add_parameter(key, tensor)
    return Slot(layer._parameters, key)
