"""Facts about any ONNX file, and how it runs here."""

import json
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..model.arrays import Array, relative_error
from .session import ProviderError, Session, listed_providers


def read_graph(path: Path) -> onnx.ModelProto:
    """Without the values of its large constants."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is no ONNX file, or is cut short.") from error
    if not model.graph.output:
        raise ValueError(f"{path} is no ONNX file: it has no outputs.")
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > 1024:
            tensor.ClearField("raw_data")
    return model


def _dtype(code: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def real_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def signature(value: onnx.ValueInfoProto) -> str:
    if not value.type.tensor_type.elem_type:
        return str(value.type.WhichOneof("value"))
    sizes = (str(dim.dim_param or dim.dim_value or "?") for dim in value.type.tensor_type.shape.dim)
    return f"{_dtype(value.type.tensor_type.elem_type)} [{', '.join(sizes)}]"


def histogram(model: onnx.ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.node)


def parameters(model: onnx.ModelProto) -> tuple[int, int]:
    """Their count and bytes, in initialisers and Constant nodes."""
    tensors = [*model.graph.initializer]
    tensors += [
        field.t
        for node in model.graph.node
        if node.op_type == "Constant"
        for field in node.attribute
        if field.name == "value"
    ]
    sizes = [(math.prod(tensor.dims), _dtype(tensor.data_type).itemsize) for tensor in tensors]
    return sum(count for count, _ in sizes), sum(count * size for count, size in sizes)


def _concrete_shape(value: onnx.ValueInfoProto, batch: int) -> list[int]:
    """An open first size is the batch. Other open sizes are 224 in an image, and otherwise 16."""
    dims = value.type.tensor_type.shape.dim
    other = 224 if len(dims) == 4 else 16
    return [dim.dim_value if dim.dim_value > 0 else other if axis else batch for axis, dim in enumerate(dims)]


def peak_live_bytes(model: onnx.ModelProto, batch: int) -> tuple[int, int]:
    """The most that is alive at once in the file's order, and how many tensors' sizes stay unknown."""
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    del sized.graph.value_info[:]
    for value in real_inputs(sized):
        for dim, size in zip(value.type.tensor_type.shape.dim, _concrete_shape(value, batch), strict=True):
            dim.dim_value = size
    graph = onnx.shape_inference.infer_shapes(sized, data_prop=True).graph
    sizes = {}
    for value in (*real_inputs(sized), *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if tensor.elem_type and tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            sizes[value.name] = math.prod(dim.dim_value for dim in tensor.shape.dim) * _dtype(tensor.elem_type).itemsize
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    last_use = {name: index for index, node in enumerate(nodes) for name in node.input}
    last_use |= {value.name: len(nodes) for value in graph.output}
    live, peak = {value.name for value in real_inputs(sized)}, 0
    for index, node in enumerate(nodes):
        live |= set(node.output)
        peak = max(peak, sum(sizes.get(name, 0) for name in live))
        live = {name for name in live if last_use.get(name, -1) > index}
    return peak, sum(name not in sizes for node in nodes for name in node.output if name)


def sample_feeds(model: onnx.ModelProto, batch: int) -> dict[str, Array]:
    """Noise for floats, and ones for integers, which are valid as ids and as masks."""
    generator, feeds = np.random.default_rng(0), {}
    for value in real_inputs(model):
        shape, dtype = _concrete_shape(value, batch), _dtype(value.type.tensor_type.elem_type)
        feeds[value.name] = (generator.standard_normal(shape) if dtype.kind == "f" else np.ones(shape)).astype(dtype)
    return feeds


def optimized(path: Path) -> onnx.ModelProto:
    """The graph that ONNX Runtime's CPU provider runs."""
    with tempfile.TemporaryDirectory() as folder:

        def configure(settings: Any) -> None:
            settings.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")

        Session(path, "cpu", configure=configure)
        return read_graph(Path(folder, "optimized.onnx"))


def _run(session: Session, feeds: dict[str, Array]) -> dict[str, Array]:
    try:
        return session.run(feeds)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise ProviderError(f"It did not run on {session.provider} with made-up inputs: {error}") from error


def profile(path: Path, feeds: dict[str, Array], runs: int = 5) -> dict[str, float]:
    """Milliseconds of one warm run on the CPU, for each kind of op."""
    with tempfile.TemporaryDirectory() as folder:

        def configure(settings: Any) -> None:
            settings.enable_profiling = True
            settings.profile_file_prefix = str(Path(folder, "profile"))

        session = Session(path, "cpu", configure=configure)
        for _ in range(runs + 1):
            _run(session, feeds)
        events = json.loads(Path(session.native.end_profiling()).read_bytes())
    warm = next(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    times: dict[str, float] = {}
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm:
            times[event["args"]["op_name"]] = times.get(event["args"]["op_name"], 0) + event["dur"] / runs / 1e3
    return times


@dataclass
class Trial:
    provider: str
    failure: str | None = None
    start_ms: float = math.nan  # opening the session and its first run
    median_ms: float = math.nan
    error: float = math.nan  # the worst output's relative L2, against the CPU's


def compare(path: Path, batch: int, seconds: float = 2) -> Iterator[Trial]:
    feeds, on_cpu = sample_feeds(read_graph(path), batch), None
    for provider in listed_providers():
        try:
            began = time.perf_counter()
            session = Session(path, provider, pinned_batch=batch)
            results = _run(session, feeds)
        except ProviderError as error:
            if on_cpu is None:
                raise
            yield Trial(provider, str(error))
            continue
        marks = [time.perf_counter()]
        while len(marks) < 4 or marks[-1] - marks[0] < seconds:
            _run(session, feeds)
            marks.append(time.perf_counter())
        on_cpu = on_cpu or results
        numeric = [
            name for name, array in on_cpu.items() if isinstance(array, np.ndarray) and array.dtype.kind in "fiu"
        ]
        worst = max((relative_error(results[name], on_cpu[name]) for name in numeric), default=math.nan)
        yield Trial(provider, None, (marks[0] - began) * 1e3, statistics.median(np.diff(marks)) * 1e3, worst)
