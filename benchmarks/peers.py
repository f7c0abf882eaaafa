"""The benchmark beside other engines, each at its best settings. Takes the options of `bench`, and --peers."""

import argparse
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.bench.engines import Engine, Running
from paddle_fused_vit.bench.unavailable import UnavailableError
from paddle_fused_vit.cli import main
from paddle_fused_vit.model.arrays import Array
from paddle_fused_vit.model.spec import ViT

CONVERTED = Path(__file__).resolve().parents[1] / "build/peers"
# ONNX Runtime has no such switch, so it runs uncapped.
_ONEDNN_CAPS = {"avx2": "AVX2", "avx512": "AVX512_CORE_BF16"}


def _require(module: str, case: Case) -> Any:
    if case.device != "cpu":
        raise UnavailableError("this peer is set up for the CPU only")
    if case.isa in _ONEDNN_CAPS:
        os.environ["ONEDNN_MAX_CPU_ISA"] = _ONEDNN_CAPS[case.isa]
    try:
        return import_module(module)
    except ImportError as error:
        raise UnavailableError(f"not installed: pip install {module.partition('.')[0]}") from error


def _kept(vit: ViT, name: str, make: Callable[[Path], object]) -> Path:
    """A converted model, made once for these weights."""
    key = hashlib.sha256(repr(vit.spec).encode() + vit.weights["blocks.0.mlp.fc1.weight"].tobytes()).hexdigest()[:12]
    path = CONVERTED / key / name
    if not (done := path.with_name(f"{name}.done")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(path)
        done.touch()
    return path


def static_model(case: Case, vit: ViT) -> Path:
    def save(path: Path) -> None:
        import paddle

        shape = [None, vit.spec.in_chans, *vit.spec.img_size]
        paddle.jit.save(case.stock(vit), str(path), [paddle.static.InputSpec(shape, "float32")])

    return _kept(vit, "model", save)


def paddle2onnx_model(case: Case, vit: ViT) -> Path:
    def convert(path: Path) -> None:
        if not (command := Path(sys.executable).with_name("paddle2onnx")).exists():
            raise UnavailableError("not installed: pip install paddle2onnx")
        files = ["--model_filename", "model.json", "--params_filename", "model.pdiparams", "--save_file", str(path)]
        subprocess.run(
            [command, "--model_dir", static_model(case, vit).parent, *files, "--opset_version", "17"], check=True
        )

    return _kept(vit, "model.onnx", convert)


def our_onnx_model(case: Case, vit: ViT, **options: Any) -> Path:
    from paddle_fused_vit import export_onnx

    name = "-".join(["ours", *options.values()]) + ".onnx"
    return _kept(
        vit,
        name,
        lambda path: export_onnx(vit, path, outputs=["logits" if vit.spec.classifies else "features"], **options),
    )


def _paddle_inference(case: Case, vit: ViT) -> Running:
    paddle, path = _require("paddle", case), static_model(case, vit)
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(case.threads)
    predictor = paddle.inference.create_predictor(config)
    return Running(lambda images: predictor.run([paddle.to_tensor(images)])[0].numpy(), "fp32", "oneDNN")


def onnx_runtime(
    precision: str, case: Case, vit: ViT, model: Callable[[Case, ViT], Path] = paddle2onnx_model
) -> Running:
    runtime, path = _require("onnxruntime", case), model(case, vit)
    if precision == "int8" and model is paddle2onnx_model:
        quantize = import_module("onnxruntime.quantization").quantize_dynamic
        path = _kept(
            vit, "dynamic-int8.onnx", partial(quantize, path, op_types_to_quantize=["MatMul"], per_channel=True)
        )
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = case.threads
    session = runtime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return Running(lambda images: session.run(None, {name: images})[0], precision)


def openvino(precision: str, case: Case, vit: ViT, model: Callable[[Case, ViT], Path] = paddle2onnx_model) -> Running:
    ov = _require("openvino", case)
    core, path = ov.Core(), model(case, vit)
    capped = case.isa in ("avx2", "portable")  # OpenVINO lists what the processor has, whatever the cap
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") and not capped
    if precision == "bf16" and not has_bf16:
        raise UnavailableError("this processor has no bfloat16")

    def calibrate(target: Path) -> None:
        nncf = _require("nncf", case)
        pictures = [case.picture(vit, picture)[None] for picture in case.pictures()[:16]] or [case.inputs(vit)[:1]]
        options = {"model_type": nncf.ModelType.TRANSFORMER, "fast_bias_correction": True, "subset_size": len(pictures)}
        ov.save_model(nncf.quantize(core.read_model(path), nncf.Dataset(pictures), **options), target, False)

    graph = core.read_model(_kept(vit, f"nncf-{len(case.pictures())}.xml", calibrate) if precision == "int8" else path)
    graph.reshape([case.batch, vit.spec.in_chans, *vit.spec.img_size])  # fixed shapes are faster
    hint = "bf16" if precision != "fp32" and has_bf16 else "f32"
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": case.threads, "INFERENCE_PRECISION_HINT": hint}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return Running(lambda images: request.infer(images, share_inputs=True, share_outputs=True)[0], precision)


def _torch_compile(precision: str, case: Case, vit: ViT) -> Running:
    torch = _require("torch", case)
    _require("timm", case)
    from timm_model import build_timm

    if precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # it would be ten times slower
        raise UnavailableError("this processor has no bfloat16")
    torch.set_num_threads(case.threads)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = torch.compile(build_timm(vit).to(dtype), dynamic=False, options={"freezing": True})

    def run(images: Array) -> Array:
        with torch.no_grad():
            return np.asarray(model(torch.from_numpy(images).to(dtype)).float())

    return Running(run, precision)


PADDLE_INFERENCE = Engine("Paddle Inference", _paddle_inference)
ONNX_RUNTIME = {
    precision: Engine(f"ONNX Runtime {precision}", partial(onnx_runtime, precision)) for precision in ("fp32", "int8")
}
OPENVINO = {
    precision: Engine(f"OpenVINO {precision}", partial(openvino, precision)) for precision in ("fp32", "bf16", "int8")
}
TORCH = {
    precision: Engine(f"torch.compile {precision}", partial(_torch_compile, precision))
    for precision in ("fp32", "bf16")
}

FAMILIES = {
    "paddle": [PADDLE_INFERENCE],
    "onnxruntime": [*ONNX_RUNTIME.values()],
    "openvino": [*OPENVINO.values()],
    "torch": [*TORCH.values()],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--peers", choices=FAMILIES, nargs="+", default=list(FAMILIES))
    chosen, others = parser.parse_known_args()
    sys.exit(main(["bench", *others], peers=[engine for family in chosen.peers for engine in FAMILIES[family]]))
