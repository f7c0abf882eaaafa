"""Builds, tests and times the CUDA core on a machine with a GPU, PyTorch and timm. It needs no Paddle."""

import argparse
import hashlib
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402
import torch  # noqa: E402
from timm_model import build_timm  # noqa: E402

from paddle_fused_vit.files import write_text  # noqa: E402
from paddle_fused_vit.model import families, reference  # noqa: E402
from paddle_fused_vit.model.arrays import relative_error  # noqa: E402
from paddle_fused_vit.model.precision import PRECISIONS  # noqa: E402
from paddle_fused_vit.model.program import packed_weights, to_text  # noqa: E402
from paddle_fused_vit.model.random_weights import random_weights  # noqa: E402
from paddle_fused_vit.model.spec import ViT  # noqa: E402
from paddle_fused_vit.model.vit_programs import features_of, vit_program  # noqa: E402

STEPS = ("build", "test", "time", "sanitize")


def source_hash() -> str:
    files = sorted(
        path for folder in ("base", "quant", "model", "cuda") for path in (ROOT / "csrc" / folder).rglob("*.*")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


class Check:
    """With --rehearse, the GPU is the tests' software model and PyTorch runs on the CPU."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.real = arguments, not arguments.rehearse
        self.place, self.folder = ("cuda", ROOT / "build/gpu") if self.real else ("cpu", ROOT / "build/emulated")

    def build(self) -> str:
        if not self.real:
            return "the emulated core, built by make test-cuda"
        options = {
            "FUSED_VIT_CUDA": 1,
            "CMAKE_CUDA_ARCHITECTURES": "{}{}".format(*torch.cuda.get_device_capability()),
            "CMAKE_CUDA_FLAGS": "-lineinfo",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": import_module("pybind11").get_cmake_dir(),
        }
        subprocess.run(
            [
                "cmake",
                "-GNinja",
                "-S",
                ROOT,
                "-B",
                self.folder,
                *(f"-D{key}={value}" for key, value in options.items()),
            ],
            check=True,
        )
        subprocess.run(["cmake", "--build", self.folder], check=True)
        return "passed"

    def _pytest(self, *arguments: str) -> list[str]:
        target = "gpu" if self.real else "rehearsal"
        return [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "tests/core",
            f"--target={target}",
            f"--build-folder={self.folder}",
            *arguments,
        ]

    def test(self) -> str:
        subprocess.run(
            self._pytest("--tb=short", *([] if self.real else ["-k", "test_family and plain"])), cwd=ROOT, check=True
        )
        return "passed"

    def sanitize(self) -> str:
        # Without PyTorch's cache each buffer is an allocation of its own, whose ends the tool guards.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        for tool in ("memcheck", "racecheck", "synccheck"):
            sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=fused_vit"]
            tests = self._pytest(
                "-k",
                "test_family and (cae or plain) or several_runs or one_token",
                *([] if self.real else ["--collect-only", "-qq"]),
            )
            subprocess.run(sanitizer * self.real + tests, cwd=ROOT, env=environment, check=True)
        return "passed" if self.real else "not run"

    def _milliseconds(self, call: Callable[[], Any]) -> float:
        wait = torch.cuda.synchronize if self.real else int

        def average(count: int) -> float:
            wait()
            start = time.perf_counter()
            for _ in range(count):
                call()
            wait()
            return 1e3 * (time.perf_counter() - start) / count

        average(3)
        count = max(1, int(40 / average(1)))
        return round(statistics.median(average(count) for _ in range(3)), 4)

    def _ours(self, core: Any, vit: ViT, precision: str) -> Callable[[Any], tuple[Callable[[], Any], Any]]:
        def raw(tensor: Any) -> tuple[int, str, list[int]]:
            return tensor.data_ptr(), "float32", list(tensor.shape)

        weights = {name: torch.from_numpy(array).to(self.place) for name, array in vit.weights.items()}
        program = vit_program(vit.spec, {"features": features_of(vit.spec)})
        model = core.Model(to_text(program, precision), [raw(weights[name]) for name in packed_weights(program)], 0)

        def bind(x: Any) -> tuple[Callable[[], Any], Any]:
            def call() -> Any:
                stream = torch.cuda.current_stream().cuda_stream if self.real else 0
                return core.Call(raw(x), raw(weights["pos_embed"]), stream)

            (shape,), size = model.plan(call())
            tokens, workspace = (
                torch.empty(shape, device=self.place),
                torch.empty(size, dtype=torch.uint8, device=self.place),
            )

            def run() -> Any:
                model.run(call(), [tokens.data_ptr()], workspace.data_ptr(), size)
                return torch.addmm(weights["head.bias"], tokens, weights["head.weight"])

            result = run()
            if not self.real:
                return run, result
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                replayed = run()
            graph.replay()
            assert torch.equal(replayed, result), "a CUDA graph gave another result"
            return lambda: (graph.replay(), run)[0], result  # `run` keeps the buffers alive

        return bind

    def _engines(self, core: Any, vit: ViT) -> Iterator[tuple[str, Callable[[Any], tuple[Callable[[], Any], Any]]]]:
        def bind(model: Any, dtype: Any, tf32: bool, x: Any) -> tuple[Callable[[], Any], Any]:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
            call = partial(model, x.to(dtype))
            return call, call().float().clone()

        for name, dtype in {
            "fp32": torch.float32,
            "tf32": torch.float32,
            "bf16": torch.bfloat16,
            "fp16": torch.float16,
        }.items():
            model = build_timm(vit).to(self.place, dtype)
            yield f"timm eager {name}", partial(bind, model, dtype, name == "tf32")
            if name in self.arguments.compile:
                torch.compiler.reset()
                compiled = torch.compile(model, mode=self.arguments.mode, dynamic=False)
                yield f"torch.compile {self.arguments.mode} {name}", partial(bind, compiled, dtype, name == "tf32")
        torch.backends.cuda.matmul.allow_tf32 = False
        modern = not self.real or torch.cuda.get_device_capability() >= (8, 0)
        for precision in PRECISIONS[1:] if modern else ("fp32", "fp16"):
            yield f"fused {precision}", self._ours(core, vit, precision)

    def time(self) -> list[dict[str, Any]]:
        sys.path.insert(0, str(self.folder))
        core, rows = import_module("_native" if self.real else "_emulated"), []
        for name in self.arguments.models:
            spec = families.spec_of(
                name, **{} if self.real else {"depth": 1, "embed_dim": 64, "num_heads": 2, "img_size": 32}
            )
            vit = ViT(spec, random_weights(spec))
            images = np.random.default_rng(0).standard_normal(
                (max(self.arguments.batches), 3, *spec.img_size), np.float32
            )
            expected = reference.forward(*vit, images[:1])
            with torch.no_grad():
                for engine, bind in self._engines(core, vit):
                    for batch in self.arguments.batches:
                        call, result = bind(torch.from_numpy(images[:batch]).to(self.place))
                        error = float(f"{relative_error(result[:1].cpu().numpy(), expected):.2g}")
                        rows.append(
                            {
                                "model": name,
                                "batch": batch,
                                "engine": engine,
                                "ms": self._milliseconds(call),
                                "error": error,
                            }
                        )
                        print(*rows[-1].values(), flush=True)
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", choices=STEPS, nargs="+", default=STEPS)
    parser.add_argument(
        "--models",
        nargs="+",
        default=[f"ViT_{size}_patch16_{side}" for side in (224, 384) for size in ("base", "large")],
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument(
        "--compile",
        nargs="*",
        default=["fp16"],
        help="precisions for torch.compile, which takes a while for each shape",
    )
    parser.add_argument("--mode", default="reduce-overhead", help="torch.compile's; max-autotune also uses CUDA graphs")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks/results", help="a folder")
    parser.add_argument("--rehearse", action="store_true", help=Check.__doc__)
    arguments = parser.parse_args()
    if arguments.rehearse and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        environment = runpy.run_path(str(ROOT / "tests/emulation/run.py"))["sanitized_environment"]()
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)
    gpu = "rehearsal" if arguments.rehearse else torch.cuda.get_device_name()
    path = (
        ROOT / "build" if arguments.rehearse else arguments.output
    ) / f"gpu-{re.sub('[^a-z0-9]+', '-', gpu.lower())}.json"
    header = {"gpu": gpu, "sources": source_hash(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    document = earlier if header.items() <= earlier.items() else header
    for step in arguments.steps:
        try:
            document[step] = getattr(Check(arguments), step)()
        except Exception as error:  # time on a GPU is scarce, so the other steps still run
            traceback.print_exc()
            document[step] = f"FAILED: {error}"
        write_text(path, json.dumps(document, indent=1) + "\n")
    print(f"Wrote {path}")
    sys.exit(any(str(document[step]).startswith("FAILED") for step in arguments.steps))


if __name__ == "__main__":
    main()
