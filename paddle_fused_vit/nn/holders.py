"""Layers that give the encoder's weights their stock names, and refuse any change that the op would not follow."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn.layer.layers import HookRemoveHelper

from ..model.layers import INDEX_SUFFIX
from .custody import take_over
from .summary import is_summary_hook


def refuse_change(what: str) -> NoReturn:
    raise TypeError(
        f"The fused encoder runs as one op, so {what}. Change the stock model and fuse it again, "
        "or work with forward_tokens, forward_intermediates or blocks[i]."
    )


class Holder(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        take_over(self)
        self._summary_hooks: OrderedDict[int, Any] = OrderedDict()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        refuse_change("this part can't be called by itself")

    def _accept_hook(self) -> None:
        refuse_change("a hook on this part would never run")

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._accept_hook()
        return super().register_forward_pre_hook(*args, **kwargs)

    def register_forward_post_hook(self, hook: Any, *args: Any, **kwargs: Any) -> Any:
        if is_summary_hook(hook):  # kept apart, for whoever runs this part to report with
            handle = HookRemoveHelper(self._summary_hooks)
            self._summary_hooks[handle._hook_id] = hook
            return handle
        self._accept_hook()
        return super().register_forward_post_hook(hook, *args, **kwargs)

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
        is_traced = name == "forward" and isinstance(value, StaticFunction)
        if not (swaps_weight or is_traced or name == "training" or (name.startswith("_") and name != "_epsilon")):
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


def hold(root: paddle.nn.Layer, name: str, tensor: paddle.Tensor, parts: Mapping[str, Holder]) -> None:
    """Files a tensor under its dotted name. The layers on the way are those in `parts`, or else plain holders."""
    *path, key = name.split(".")
    layer = root
    for depth, step in enumerate(path, 1):
        if step not in layer._sub_layers:
            part = parts.get(".".join(path[:depth]))
            layer.add_sublayer(step, Holder() if part is None else part)
        layer = layer._sub_layers[step]
    if key == INDEX_SUFFIX:
        layer.register_buffer(key, tensor)
    else:
        layer.add_parameter(key, tensor)
