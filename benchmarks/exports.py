"""Our ONNX files beside paddle2onnx's, on ONNX Runtime and OpenVINO."""

from functools import partial

import peers
from common import RESULTS, run_case, save

from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.bench.engines import Engine
from paddle_fused_vit.native import core


def main() -> None:
    ours = peers.our_onnx_model
    engines = [
        Engine("ONNX Runtime, paddle2onnx", partial(peers.onnx_runtime, "fp32")),
        Engine("ONNX Runtime, standard", partial(peers.onnx_runtime, "fp32", model=ours)),
        Engine(
            "ONNX Runtime, onnxruntime", partial(peers.onnx_runtime, "fp32", model=partial(ours, target="onnxruntime"))
        ),
        Engine(
            "ONNX Runtime, standard int8", partial(peers.onnx_runtime, "int8", model=partial(ours, precision="int8"))
        ),
        Engine("OpenVINO, paddle2onnx", partial(peers.openvino, "fp32")),
        Engine("OpenVINO, standard", partial(peers.openvino, "fp32", model=ours)),
    ]
    case = Case(weights="google/vit-base-patch16-224", threads=core.num_threads())
    results = run_case("ViT-B/16, batch 1", case, engines, rounds=8)
    save(RESULTS / "exports.json", command="python benchmarks/exports.py", results=results)


if __name__ == "__main__":
    main()
