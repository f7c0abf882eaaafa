"""export, inspect and compare."""

from argparse import Namespace

from ..onnx import analysis
from ..onnx.export import export_onnx
from ..onnx.providers import ProviderError
from .arguments import stated_processing
from .terminal import console, printable, table


def export(arguments: Namespace) -> None:
    keys = ("arch", "precision", "batch_size", "outputs", "target", "img_size", "prefix", "allow_untrained")
    options = {key: getattr(arguments, key) for key in keys}
    export_onnx(arguments.source, arguments.output, **options, **stated_processing(arguments))


def inspect(arguments: Namespace) -> None:
    model, out = analysis.read_graph(arguments.file), console()
    opsets = ", ".join(f"{entry.domain} {entry.version}".strip() for entry in model.opset_import)
    out.print(printable(f"{arguments.file}: IR {model.ir_version}, opset {opsets}, from {model.producer_name or '?'}"))
    for role, values in (("input ", analysis.real_inputs(model)), ("output", model.graph.output)):
        for value in values:
            out.print(printable(f"{role} {value.name}: {analysis.signature(value)}"))
    count, stored = analysis.parameters(model)
    peak, unknown = analysis.peak_live_bytes(model, arguments.batch)
    out.print(f"parameters: {count:,} in {stored / 1e6:.1f} MB")
    out.print(f"peak live tensors: {peak / 1e6:.1f} MB" + (f", without {unknown} of unknown size" if unknown else ""))

    columns = {"in the file": dict(analysis.histogram(model))}
    times: dict[str, float] = {}
    try:
        columns["optimised"] = dict(analysis.histogram(analysis.optimized(arguments.file)))
        if arguments.profile:
            times = analysis.profile(arguments.file, analysis.sample_feeds(model, arguments.batch))
    except (ProviderError, ValueError) as error:
        if arguments.profile:
            raise
        out.print(f"No optimised graph: {error}")
    shown = table(["op"], [*columns, *["ms"] * bool(times)])
    ops = sorted({op for column in columns.values() for op in column}, key=lambda op: (-times.get(op, 0), op))
    for op in ops:
        spent = [f"{times[op]:.2f}"] if op in times else []
        shown.add_row(printable(op), *(str(column.get(op, "")) for column in columns.values()), *spent)
    shown.add_row(
        "all",
        *(str(sum(column.values())) for column in columns.values()),
        *[f"{sum(times.values()):.2f}"] * bool(times),
    )
    out.print(shown)


def compare(arguments: Namespace) -> None:
    trials, out = list(analysis.compare(arguments.file, arguments.batch)), console()
    shown = table(["provider"], ["start and first run, ms", "median after that, ms", "error against cpu"])
    for trial in trials:
        if trial.failure is None:
            shown.add_row(trial.provider, f"{trial.start_ms:.0f}", f"{trial.median_ms:.2f}", f"{trial.error:.1e}")
    out.print(shown)
    for trial in trials:
        if trial.failure:
            out.print(f"{trial.provider}: {trial.failure}")
