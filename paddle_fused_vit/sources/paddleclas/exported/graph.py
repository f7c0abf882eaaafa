"""Has Paddle read an exported graph and run it once. Gives the ops that work on the images, with their operands.

paddle.jit.load is not used, since it unpickles the .info file beside a graph.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.base import core

from ....model.arrays import Array
from ....model.program import split_text
from ...tensors import widen_bfloat16
from . import pdiparams

FUSED, SCORE_OPS = "fused_vit_program", ("softmax", "sigmoid")
# They move values and change none. Whether they move them as a ViT does shows when the run is compared.
_LAYOUT = frozenset("reshape transpose flatten squeeze unsqueeze cast assign share_data dropout combine".split())
_COMPUTING = frozenset(
    "conv2d matmul linear_v2 add multiply divide scale concat slice split split_with_num unbind softmax sigmoid gelu "
    "tanh layer_norm batch_norm mean p_norm maximum clip pad3d".split()
)
# Stock models apply these to weights and sizes alone. Nothing else is run: some ops write files, or are random.
_ON_CONSTANTS = frozenset(
    "parameter full full_int_array full_like assign_value shape shape64 stack expand expand_as tile gather gather_nd "
    "index_select subtract floor_divide remainder eye bicubic_interp bilinear_interp".split()
)
_SHAPES, _ENDS = ("shape", "shape64"), ("data", "feed", "fetch")


@dataclass
class Op:
    kind: str
    layer: str  # where in the model it came from, if the graph says
    attributes: dict[str, Any]
    # An array for a constant, FROM_IMAGES, a list of these, or None for one that was left out.
    operands: list[Any] = field(default_factory=list)
    # What went in and came out in the run, for the few ops whose results are compared.
    input: Array | None = None
    output: Array | None = None

    @property
    def constants(self) -> list[Any]:
        return [operand for operand in self.operands if operand is not FROM_IMAGES and operand is not None]

    @property
    def joins_two(self) -> bool:
        """Whether both operands come from the images."""
        return len(self.operands) == 2 and all(operand is FROM_IMAGES for operand in self.operands)


FROM_IMAGES = object()


@dataclass
class Run:
    ops: list[Op]
    images: Array
    output: Array
    half: bool  # whether the output was rounded to 16 bits


def refuse(path: Path, op: Op, reason: str) -> NoReturn:
    where = f" in {op.layer.strip('/')}" if op.layer.strip("/") else ""
    raise ValueError(f"Can't reproduce {path} from its op {op.kind}{where}: {reason}.")


def _kind(op: Any) -> str:
    """Our own op has no name until it is registered, and reading it needs no compiler."""
    if op.name().startswith("custom_op.fused_vit_") or not op.name():
        return FUSED if {"program", "readout"} & op.attrs().keys() else "of a plug-in"
    return str(op.name().rpartition(".")[2].rstrip("_"))


def _describe(op: Any) -> Op:
    attributes = op.attrs()
    return Op(_kind(op), attributes.get("struct_name", ""), attributes)


@contextmanager
def _blaming(path: Path, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Paddle's C++ errors come as many types, each with a long trace
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = next((line for line in lines if "Error" in line), lines[0] if lines else type(error).__name__)
        raise ValueError(f"{path} {problem} ({reason.rstrip('.')}).") from error


@contextmanager
def _temporary_scope() -> Iterator[Any]:
    """Paddle keeps every scope, and so its weights, for the life of the process."""
    scope = paddle.static.Scope()
    try:
        yield scope
    finally:
        scope.erase(scope.local_var_names())


@contextmanager
def _several_threads() -> Iterator[None]:
    """Paddle's products use the count in OMP_NUM_THREADS, which it sets to 1 unless the user has."""
    usual = int(os.environ.get("OMP_NUM_THREADS", 1))
    core.set_num_threads(max(usual, min(os.cpu_count() or 1, 4)))
    try:
        yield
    finally:
        core.set_num_threads(usual)


def _read_program(path: Path) -> tuple[Any, list[str]]:
    """The program, and its parameters' names in the order that they are stored."""
    if path.suffix == ".json":
        program = paddle.static.Program()
        core.deserialize_pir_program(str(path), program)
        names = [op.attrs()["parameter_name"] for op in program.global_block().ops if _kind(op) == "parameter"]
    else:
        description = core.ProgramDesc(path.read_bytes())
        names = [var.name() for var in description.block(0).all_vars() if var.persistable()]
        program = paddle.pir.translate_to_pir(description)
    return program, sorted(set(names) - {"feed", "fetch"})


def _read_parameters(path: Path, program: Any, names: list[str], scope: Any) -> dict[str, Array]:
    """Also lends them to the scope, for the run."""
    if len(stored := pdiparams.read(path)) != len(names):
        raise ValueError(f"it has {len(stored)} tensors, not {len(names)}")
    for name, array in zip(names, stored, strict=True):
        scope.var(name).get_tensor().set(array, paddle.CPUPlace(), zero_copy=True)
    arrays = dict(zip(names, map(widen_bfloat16, stored), strict=True))
    for op in program.global_block().ops:
        name = op.attrs().get("parameter_name")
        if _kind(op) == "parameter" and list(arrays[name].shape) != op.result(0).shape:
            raise ValueError(f"{name} has shape {list(arrays[name].shape)}, not {op.result(0).shape}")
    return arrays


def _probe(path: Path, value: Any, size: tuple[int, int] | None) -> Array:
    if len(value.shape) != 4 or value.shape[1] < 1:
        raise ValueError(f"{path} takes {value.shape}, not images of [batch, channels, height, width].")
    batch, channels, *sides = value.shape
    if min(sides) < 1 and size is None:
        raise ValueError(f"{path} does not state its image size. Pass its config as arch, or img_size.")
    sides = [side if side > 0 else size[axis] for axis, side in enumerate(sides)]  # type: ignore[index]
    return np.random.default_rng(0).standard_normal((max(batch, 1), channels, *sides), np.float32)


def _ops_on_images(path: Path, program: Any, images: Any) -> tuple[list[Any], set[Any]]:
    """The ops that compute on the images, in order, and the ids of all values that depend on them."""
    computing, from_images = [], {images.id}
    for op in program.global_block().ops:
        kind = _kind(op)
        if kind in _ENDS:
            continue
        if kind not in _LAYOUT | _COMPUTING | _ON_CONSTANTS | {FUSED}:
            refuse(path, _describe(op), "a plain ViT has none, so only Paddle can run this model")
        if kind not in _SHAPES and any(v.initialized() and v.id in from_images for v in op.operands_source()):
            from_images.update(value.id for value in op.results())
            if kind not in _LAYOUT and op.name() != "builtin.split":  # which only unpacks a list
                computing.append(op)
    return computing, from_images


def _trace(computing: list[Any], from_images: set[Any], parameters: dict[str, Array]) -> list[Op]:
    """Each array that only a run can give is still Paddle's value for it."""

    def operand(value: Any) -> Any:
        if not value.initialized():
            return None
        source = value.get_defining_op()
        if _kind(source) == "combine":
            return [operand(part) for part in source.operands_source()]
        if value.id in from_images:
            return FROM_IMAGES
        return parameters[source.attrs()["parameter_name"]] if _kind(source) == "parameter" else value

    ops: list[Op] = []
    last_activation = next((op for op in reversed(computing) if _kind(op) in SCORE_OPS), None)
    for source in computing:
        op = _describe(source)
        op.operands = [operand(value) for value in source.operands_source()]
        # A block starts with a norm and ends with an add, and its softmax shows the number of heads.
        first_softmax = op.kind == "softmax" and all(earlier.kind != "softmax" for earlier in ops)
        after_layout_ops = op.kind == FUSED and _kind(source.operand_source(0).get_defining_op()) not in _ENDS
        if op.kind == "layer_norm" or source is last_activation or after_layout_ops:
            op.input = source.operand_source(0)
        if first_softmax or (op.kind == "add" and op.joins_two):
            op.output = source.result(0)
        ops.append(op)
    return ops


def _feed_instead(program: Any, op: Any, array: Array, readers: list[Op]) -> dict[str, Array]:
    """Puts a float32 input in the place of an op."""
    name, result = f"probe_{_kind(op)}", op.result(0)
    for reader in readers:  # the result is freed with its op
        if isinstance(reader.input, paddle.pir.Value) and reader.input.is_same(result):
            reader.input = array
    with paddle.static.program_guard(program):
        stand_in = paddle.static.data(name, array.shape, "float32")
        paddle.pir.set_insertion_point(op)
        result.replace_all_uses_with(stand_in if result.dtype == stand_in.dtype else stand_in.astype(result.dtype))
    program.global_block().remove_op(op)
    return {name: array}


def _execute(program: Any, scope: Any, feeds: dict[str, Array], ops: list[Op], fetch: Any) -> Array:
    """Runs the program, and puts what it gives in the place of Paddle's values in `ops`. Returns the output."""
    fields = [[op.operands, op.input, op.output] for op in ops]
    result = fetch.operand_source(0)
    program.global_block().remove_op(fetch)
    leaves = [result, *paddle.utils.flatten(fields)]
    values = {leaf.id: leaf for leaf in leaves if isinstance(leaf, paddle.pir.Value)}
    arrays = paddle.static.Executor(paddle.CPUPlace()).run(program, feeds, list(values.values()), scope=scope)
    fetched = dict(zip(values, map(widen_bfloat16, arrays), strict=True))
    fields = paddle.utils.map_structure(lambda x: fetched[x.id] if isinstance(x, paddle.pir.Value) else x, fields)
    for op, arrays in zip(ops, fields, strict=True):
        op.operands, op.input, op.output = arrays
    return fetched[result.id]


def _is_identity(op: Op) -> bool:
    """Paddle 2 multiplies a graph's output by one."""
    return (
        op.kind == "scale" and op.operands[1] is not FROM_IMAGES and op.operands[1] == 1 and not op.attributes["bias"]
    )


def program_text(op: Op) -> str:
    """Of our op. The core translates one that was saved in format 1."""
    if "program" in op.attributes:
        return str(op.attributes["program"])
    from ....native import core as native

    shapes = [(0, "float32", weight.shape) for weight in op.operands[2]]
    return native.translate_format_1(op.attributes["description"], op.attributes["readout"], shapes)


def _fused_shape(path: Path, op: Op, images: Array) -> tuple[int, ...]:
    """Of our op's output. Its token count is open where the image size is."""
    _, first, *others = split_text(program_text(op), path)
    if first["layer"] != "embed" or sum(line["layer"] == "output" for line in others) != 1:
        refuse(path, op, "it runs only some of a ViT's layers, so only Paddle can run this model")
    *tokens, dim = op.attributes["out_shape"][int("program" in op.attributes) :]  # format 1 leaves out the batch
    if tokens == [-1]:
        patch, prefix = int(first["patch_size"]), len(first["prefix"].split(",")) if "prefix" in first else 0
        skipped = sum(int(line["keep"].split(",")[0]) for line in others if "keep" in line)
        tokens = [prefix + (images.shape[2] // patch) * (images.shape[3] // patch) - skipped]
    return len(images), *tokens, dim


def run(path: Path, size: tuple[int, int] | None) -> Run:
    """`size` is used only if the graph leaves the image size open."""
    with paddle.pir_utils.IrGuard(), _temporary_scope() as scope:
        with _blaming(path, "is damaged, or from a newer Paddle than this one"):
            program, names = _read_program(path)
        ends = [op for op in program.global_block().ops if _kind(op) in _ENDS]
        if (outputs := sum(_kind(op) == "fetch" for op in ends)) != 1 or len(ends) != 2:
            raise ValueError(
                f"{path} has {len(ends) - outputs} inputs and {outputs} outputs, but a ViT has one of each."
            )
        data, fetch = ends
        images, half = _probe(path, data.result(0), size), "16" in str(fetch.operand_source(0).dtype)
        computing, from_images = _ops_on_images(path, program, data.result(0))

        stored = path.with_suffix(".pdiparams")
        with _blaming(stored, f"is cut short, or does not belong to {path.name}"):
            parameters = _read_parameters(stored, program, names, scope)
        ops = _trace(computing, from_images, parameters)
        for op in ops:
            if op.kind == FUSED:  # its program says what it computes, so only what follows it is run
                op.output = np.random.default_rng(1).standard_normal(_fused_shape(path, op, images), np.float32)
        with _blaming(path, "does not run on the CPU"), _several_threads():
            feeds: dict[str, Array] = {}
            for source, op in zip(computing, ops, strict=True):
                if op.kind == FUSED and op.output is not None:
                    feeds |= _feed_instead(program, source, op.output, ops)
            output = _execute(program, scope, feeds | _feed_instead(program, data, images, ops), ops, fetch)
    return Run([op for op in ops if not _is_identity(op)], images, output, half)
