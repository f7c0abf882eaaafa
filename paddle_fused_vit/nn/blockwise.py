"""Fuses single blocks, in a model whose other parts we don't know and leave as they are."""

from functools import cache
from inspect import signature
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base.dygraph.base import in_sot_simulation_mode

from ..model.layers import Output
from ..notice import notify
from ..sources.paddleclas.parts import has_hooks
from . import custody, graphs
from .block_reading import BlockReader, named_parts, settings_of
from .custom_ops import cast, is_float_tensor, untraced
from .devices import on_device_of
from .outside_graphs import call_outside_graphs
from .runner import Packing, ProgramRunner


def _structure(block: nn.Layer) -> list[Any]:
    """Changes whenever the block may compute something else, other than through its weights' values."""
    entries: list[Any] = []
    for name, part in named_parts(block):
        table = part._parameters
        present = isinstance(table, custody.Table) and [
            key for key in table if custody.Slot(table, key).peek() is not None
        ]
        entries.append((name, table, present, tuple(part._buffers), settings_of(part)))
        if part is not block:  # whose own hooks run, and whose forward to_static replaces
            entries.append((type(part), "forward" in vars(part), has_hooks(part)))
    return entries


class FusedBlock:
    """Comes before a block's own class, so the block keeps its parts, attributes and methods.

    Its own forward still runs for whatever the op does not cover: further arguments such as a mask, a hook on one
    of its parts, or a part that has been changed since.
    """

    _stock_class: type[nn.Layer]
    _input_name: str
    _defaults: dict[str, Any]  # of the further arguments of its forward, with which it was probed
    _runner: ProgramRunner
    _as_fused: list[Any]

    def forward(self, x: Any = None, *others: Any, **options: Any) -> Any:
        if x is None:
            x = options.pop(self._input_name, None)
        if is_float_tensor(x) and x.ndim == 3 and call_outside_graphs(_op_covers, self, others, options):
            return self._run(x, in_sot_simulation_mode(), custody.replacements)
        return self._stock_class.forward(self, x, *others, **options)

    @untraced
    def _run(self, x: Tensor, bytecode: bool, replacements: int) -> Tensor:
        """See Backbone._run_op."""
        with on_device_of(self._runner.any_weight()):
            return cast(self._runner(cast(x, paddle.float32), list(x.shape), bytecode), x.dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle can't find a class that was made at run time by its name."""
        return _empty_block, (self._stock_class,), vars(self)


def _op_covers(block: Any, others: tuple[Any, ...], options: dict[str, Any]) -> bool:
    given = dict(zip(block._defaults, others, strict=False)) | options
    if len(others) > len(block._defaults) or any(
        value is not block._defaults.get(key, ...) for key, value in given.items()
    ):
        notify("A fused block was called with more than plain tokens, so its stock forward runs.")
        return False
    if _structure(block) != block._as_fused:
        notify("A part of a fused block has a hook or has been changed, so the block's stock forward runs.")
        return False
    return True


@cache
def _fused_class(stock: Any) -> type[nn.Layer]:
    _, first, *further = signature(stock.forward).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in further}
    members = {"_stock_class": stock, "_input_name": first.name, "_defaults": defaults}
    return type(f"Fused{stock.__name__}", (FusedBlock, stock), members)


def _empty_block(stock: Any) -> nn.Layer:
    graphs.install()
    return object.__new__(_fused_class(stock))


def fuse_blocks(blocks: list[nn.Layer], precision: str) -> int:
    """Changes in place each of them that passes the probe. Returns how many are fused now."""
    reader = BlockReader()
    for block in blocks:
        if isinstance(block, FusedBlock):
            block._runner.packing.precision = precision
        elif layers := reader.read(block):
            graphs.install()
            for _, part in named_parts(block):
                if not isinstance(part._parameters, custody.Table):  # two blocks may share a part
                    custody.take_over(part)
            stock: Any = type(block)
            block.__class__ = _fused_class(stock)
            block._runner = ProgramRunner((*layers, Output()), block, Packing(precision))
            block._as_fused = _structure(block)
    return sum(isinstance(block, FusedBlock) for block in blocks)
