"""Brings traced graphs, loaded models and Paddle Inference under custody, since none of them calls our layers."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.jit.pir_translated_layer import PirTranslatedLayer
from wrapt import wrap_function_wrapper

from . import custody, glue, mixed_precision
from .custody import Custody, Slot, Table
from .stored import QuantizedTable

_OUR_OPS = "custom_op.fused_vit_"
_predictors_hide_weights = True


def _only_ours_read(value: paddle.pir.Value) -> bool:
    """A list of weights reaches an op through builtin.combine."""
    return all(
        op.name().startswith(_OUR_OPS) or (op.name() == "builtin.combine" and _only_ours_read(op.result(0)))
        for op in value.all_used_ops()
    )


class _Graph:
    """What one traced or loaded program takes from our tables."""

    def __init__(self, program: PartialProgramLayer) -> None:
        places = {id(tensor): index for index, tensor in enumerate(program._params)}
        slots = (Slot(table, key) for table in list(custody.tables) for key in table)
        held = {slot: places[id(slot.peek())] for slot in slots if id(slot.peek()) in places}
        values = {slot: program._param_values[index] for slot, index in held.items()}
        read_only = [slot for slot in held if _only_ours_read(values[slot])]
        for slot in read_only:
            slot.add_reader(program)
        # A graph also holds the parameters that it has no use for.
        self._places = {slot: index for slot, index in held.items() if not values[slot].use_empty()}
        self._custody = Custody(slot for slot in read_only if slot in self._places)
        self._derived = {slot.table for slot in self._places if type(slot.table) is not Table}
        self._replacements = custody.replacements

    def prepare(self, program: PartialProgramLayer) -> None:
        if self._replacements != custody.replacements:
            if any(slot.peek() is not program._params[index] for slot, index in self._places.items()):
                raise RuntimeError(
                    "A parameter was replaced after this graph was traced, and the graph holds the old one. "
                    "Trace the model again, or write to the parameter with set_value."
                )
            self._replacements = custody.replacements
        for table in self._derived:
            table.refresh()
        self._custody.seal()


_graphs: weakref.WeakKeyDictionary[PartialProgramLayer, _Graph] = weakref.WeakKeyDictionary()


def _build_program(build: Callable[..., None], program: PartialProgramLayer, args: Any, kwargs: Any) -> None:
    build(*args, **kwargs)
    _graphs[program] = _Graph(program)


def _run_program(run: Callable[..., Any], program: PartialProgramLayer, args: Any, kwargs: Any) -> Any:
    if graph := _graphs.get(program):
        graph.prepare(program)
    return run(*args, **kwargs)


def _build_loaded_layer(build: Callable[..., None], layer: PirTranslatedLayer, args: Any, kwargs: Any) -> None:
    build(*args, **kwargs)
    programs = (holder.infer_program for holder in layer._program_holder_dict.values())
    if any(op.name().startswith(_OUR_OPS) for program in programs for op in program.global_block().ops):
        custody.take_over(layer)


def _get_handle(get: Callable[..., Any], predictor: Any, args: Any, kwargs: Any) -> Any:
    """It finds any variable by its name, weights too. Clones share those, so no predictor is vouched for after that."""
    global _predictors_hide_weights
    if not {*args, *kwargs.values()} <= {*predictor.get_input_names(), *predictor.get_output_names()}:
        _predictors_hide_weights = False
    return get(*args, **kwargs)


def _run_predictor(run: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    glue.set_in_predictor(_predictors_hide_weights)
    try:
        return run(*args, **kwargs)
    finally:
        glue.set_in_predictor(False)


def _before_saving(*_: Any) -> None:
    """jit.save takes a graph that was traced before as it is."""
    for table in list(custody.tables):
        if isinstance(table, QuantizedTable):
            table.refresh()


@cache
def install() -> None:
    glue.load()
    wrap_function_wrapper(PartialProgramLayer, "__init__", _build_program)
    wrap_function_wrapper(PartialProgramLayer, "__call__", _run_program)
    wrap_function_wrapper(PartialProgramLayer, "sot_call", _run_program)
    wrap_function_wrapper(PirTranslatedLayer, "__init__", _build_loaded_layer)
    wrap_function_wrapper(paddle.inference.Predictor, "run", _run_predictor)
    wrap_function_wrapper(paddle.inference.Predictor, "get_input_handle", _get_handle)
    wrap_function_wrapper(paddle.inference.Predictor, "get_output_handle", _get_handle)
    mixed_precision.install()
    paddle.jit.api._register_save_pre_hook(_before_saving)
