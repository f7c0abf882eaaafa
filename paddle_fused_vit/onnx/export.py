"""Writes an ONNX file, and gives it its name only once it has been checked."""

import os
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .. import sources
from ..choices import check_choice
from ..files import check_output, replacing, user_path
from ..model import reference
from ..model.arrays import Array, Weights, checksum, relative_error
from ..model.processing import Postprocessing, to_scores
from ..model.spec import ViT, ViTSpec
from ..model.vit_programs import TOKENS, Reading, Tap, embedding_of, output_of, vit_program
from ..sources.overrides import LabelsArgument, Overrides, PostprocessingArgument, PreprocessingArgument
from . import options
from .graph import INPUT
from .metadata import Metadata
from .session import Session
from .targets import GRAPHS

# Relative L2 against the reference: several times each precision's rounding, and below any fault's.
_BOUNDS = {"fp32": 1e-4, "fp16": 2e-2, "int8": 0.15}
_BLOCK_OUTPUT = re.compile(r"block(0|[1-9][0-9]*)(_norm)?")
_PROTOBUF_LIMIT = 2**31 - (16 << 20)  # with room for the graph


def export_onnx(
    source: Any,
    path: str | os.PathLike[str],
    arch: sources.Arch = None,
    precision: str = "fp32",
    batch_size: int | None = None,
    outputs: Sequence[str] = options.DEFAULT_OUTPUTS,
    target: str = "standard",
    *,
    img_size: int | tuple[int, int] | None = None,
    prefix: str | None = None,
    labels: LabelsArgument = None,
    preprocessing: PreprocessingArgument = None,
    postprocessing: PostprocessingArgument = None,
    allow_untrained: bool = False,
) -> Path:
    """Exports whatever `load` takes, with its labels, preprocessing and postprocessing. Returns the file's path."""
    path, outputs = user_path(path), (outputs,) if isinstance(outputs, str) else tuple(outputs)
    _check_options(path, precision, batch_size, outputs, target)
    check_output(path, (source, arch, labels))
    overrides = Overrides.of(labels, preprocessing, postprocessing)
    vit = sources.read_for_pictures(source, arch, img_size, prefix, overrides)
    processing = vit.spec.processing
    if not allow_untrained:
        _refuse_untrained(vit)
    if not vit.spec.classifies and outputs == options.DEFAULT_OUTPUTS:
        outputs = ("features",)
    if not vit.spec.classifies and {"logits", "probabilities"} & set(outputs):
        raise ValueError("This model has no classifier, so its outputs can be features, tokens and blocks.")
    activation = (processing.postprocessing or Postprocessing()).activation
    if "probabilities" in outputs and activation == "none":
        raise ValueError(
            "Nothing states a softmax or sigmoid for this model. Export its logits, or pass postprocessing."
        )

    batch_size = batch_size or (1 if target == "minimal" else None)
    images = _probe_images(vit)
    program = vit_program(vit.spec, {name: _result_named(name, vit.spec) for name in outputs})
    graph = GRAPHS[target](vit.weights if precision == "fp32" else _balanced(vit), precision, batch_size)
    values, expected = graph.add_program(program, vit.spec.input_shape), reference.run(program, vit.weights, images)
    if "probabilities" in outputs:
        values["probabilities"] = graph.scores(values["probabilities"], activation)
        expected["probabilities"] = to_scores(expected["probabilities"], activation)
    model = graph.finish(values)
    kind = "classifier" if vit.spec.classifies else "features"
    onnx.helper.set_model_props(model, Metadata(kind, precision, processing).to_properties())
    external = graph.op.constant_bytes > _PROTOBUF_LIMIT
    if external and target == "minimal":
        raise ValueError("This model is over 2 GB, and the minimal target has no external data.")

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        data = f"{unfinished.name}.data"
        if external:
            for tensor in model.graph.initializer:
                if np.prod(tensor.dims) > 1024:  # shape inference must be able to read the small ones
                    onnx.external_data_helper.set_external_data(tensor, data)
        onnx.save(model, unfinished)
        del model, graph
        onnx.checker.check_model(unfinished)
        verdict = _verify(unfinished, images, expected, precision)
    print(processing, file=sys.stderr)
    print(f"Wrote {path}{f' and {data}' * external}. {verdict}", file=sys.stderr)
    return path


def _check_options(path: Path, precision: str, batch_size: int | None, outputs: tuple[str, ...], target: str) -> None:
    check_choice("precision", precision, options.PRECISIONS)
    check_choice("target", target, options.TARGETS)
    for name in outputs or ("",):
        if name not in options.OUTPUTS and not _BLOCK_OUTPUT.fullmatch(str(name)):
            raise ValueError(f"An output must be one of {options.OUTPUTS_IN_WORDS}, but got {name!r}.")
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise ValueError(f"batch_size must be a positive integer or None, but got {batch_size!r}.")
    if target == "minimal" and precision != "fp32":
        raise ValueError(f"The minimal target is float32 only, but precision is {precision}.")
    for file in (path, path.resolve()):  # a link may lead to the model itself
        if file.suffix.lower() != ".onnx":
            raise ValueError(f"The output must be a file that ends in .onnx, but is {file}.")


def _refuse_untrained(vit: ViT) -> None:
    """PaddleClas starts these biases at zero, and only warns when a checkpoint leaves them so."""
    heads = [f"{layer.name}.bias" for layer in vit.spec.head if layer.op == "linear" and layer.bias]
    signs = [f"{name} is all zeros" for name in ["blocks.0.mlp.fc2.bias", *heads] if not vit.weights[name].any()]
    if vit.spec.untrained:  # by value, since a wrapper's reading renames weights
        present = set(map(checksum, vit.weights.values()))
        signs += [f"{name} is as it was started" for name, start in vit.spec.untrained if start in present]
    if signs:
        raise ValueError(
            f"{signs[0]}, so these weights were never trained or loaded. "
            "To export them anyway, pass allow_untrained=True or --allow-untrained."
        )


def _result_named(name: str, spec: ViTSpec) -> Tap | Reading:
    """For probabilities, the logits that they are made from."""
    if tap := _BLOCK_OUTPUT.fullmatch(name):
        if int(tap[1]) >= spec.depth:
            raise ValueError(f"The model's blocks are 0 to {spec.depth - 1}, so it has no output {name}.")
        return Tap(int(tap[1]), norm=bool(tap[2]))
    return {"tokens": TOKENS, "features": embedding_of(spec)}.get(name, output_of(spec))


def _balanced(vit: ViT) -> Weights:
    """As the kernels even out channels before rounding. An install without them relies on the file's check."""
    try:
        from ..native.runner import balanced
    except ModuleNotFoundError:
        return vit.weights
    weights = dict(vit.weights)
    for index in range(vit.spec.depth):
        for layer in vit.spec.block_layers(index):
            weights |= balanced(layer, weights)
    return weights


def _probe_images(vit: ViT) -> Array:
    """Two pictures of coloured blocks with grain: quantised models are not made for white noise."""
    generator, (height, width) = np.random.default_rng(0), vit.spec.img_size
    blocks = generator.uniform(-1, 1, (2, vit.spec.in_chans, 5, 5))
    images = blocks[:, :, np.arange(height) * 5 // height][..., np.arange(width) * 5 // width]
    return (images + generator.normal(0, 0.1, images.shape)).astype(np.float32)


def _verify(path: Path, images: Array, expected: dict[str, Array], precision: str) -> str:
    if find_spec("onnxruntime") is None:
        return "Its numbers were NOT checked, which needs ONNX Runtime: pip install onnxruntime"
    actual = Session(path, "cpu").run_batch({INPUT: images})
    errors = {name: relative_error(actual[name], array) for name, array in expected.items()}
    for name, error in errors.items():
        # Softmax turns the logits' absolute error, which is several times their relative one, into its own.
        if not error <= (bound := _BOUNDS[precision] * (5 if name == "probabilities" else 1)):
            raise RuntimeError(
                f"The export's {name} are off by {error:.2g} (relative L2), but {precision} allows {bound:.2g}. "
                "Nothing was written."
            )
    return "Relative error on ONNX Runtime: " + ", ".join(f"{name} {error:.1e}" for name, error in errors.items()) + "."
