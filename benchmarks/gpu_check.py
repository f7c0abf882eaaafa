"""Builds, tests and times the CUDA core on a machine with a GPU, PyTorch and timm. It needs no Paddle."""

import argparse
import hashlib
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import traceback
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
from gpu_engines import DTYPES, Network  # noqa: E402
from gpu_timing import Sweep, print_profiles, time_sweep  # noqa: E402

from paddle_fused_vit.files import write_text  # noqa: E402
from paddle_fused_vit.model.precision import PRECISIONS  # noqa: E402

DEFAULT_STEPS = ("build", "test", "sanitize", "time")
TIME_LIMIT = 300  # seconds for a run of the tests, since a kernel can wait for ever
SANITIZED_TESTS = "test_family and (cae or plain) or several_runs or one_token"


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
        gpu = torch.cuda.get_device_name() if self.real else "rehearsal"
        name = f"gpu-{re.sub('[^a-z0-9]+', '-', gpu.lower())}.json"
        self.path = (arguments.output if self.real else ROOT / "build") / name
        header = {"gpu": gpu, "sources": source_hash(), "cuda": torch.version.cuda}
        header |= {package: version(package) for package in ("torch", "timm")}
        earlier = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.document: dict[str, Any] = earlier if header.items() <= earlier.items() else header

    def record(self, key: str, result: Any) -> None:
        self.document[key] = result
        write_text(self.path, json.dumps(self.document, indent=1) + "\n")

    def build(self) -> None:
        if not self.real:  # make test-cuda has built the emulated core
            return
        options = {
            "FUSED_VIT_CUDA": 1,
            "CMAKE_CUDA_ARCHITECTURES": "{}{}".format(*torch.cuda.get_device_capability()),
            "CMAKE_CUDA_FLAGS": "-lineinfo",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": import_module("pybind11").get_cmake_dir(),
        }
        defines = [f"-D{key}={value}" for key, value in options.items()]
        subprocess.run(["cmake", "-GNinja", "-S", ROOT, "-B", self.folder, *defines], check=True)
        subprocess.run(["cmake", "--build", self.folder], check=True)

    def _pytest(self, *arguments: str) -> list[str]:
        where = [f"--target={'gpu' if self.real else 'rehearsal'}", f"--build-folder={self.folder}"]
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/core", *where, *arguments]

    def test(self) -> None:
        selection = ["-n", "auto", "--maxprocesses", "8"] if self.real else ["-k", "test_family and plain"]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
        subprocess.run(self._pytest(*selection), cwd=ROOT, env=environment, check=True, timeout=TIME_LIMIT)
        self.record("test", "passed")

    def sanitize(self) -> None:
        # Without PyTorch's cache each buffer is an allocation of its own, whose ends the tool guards.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OPENBLAS_NUM_THREADS": "2"}
        tests = self._pytest("-k", SANITIZED_TESTS, *([] if self.real else ["--collect-only", "-qq"]))
        runs = {}
        for tool in ("memcheck", "racecheck", "synccheck"):
            sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=3"]
            sanitizer += ["--kernel-name", "kns=fused_vit"]
            runs[tool] = subprocess.Popen(sanitizer * self.real + tests, cwd=ROOT, env=environment)
        if failed := [tool for tool, run in runs.items() if run.wait(TIME_LIMIT) != 0]:
            raise RuntimeError(", ".join(failed))
        self.record("sanitize", "passed" if self.real else "not run")

    def _core(self) -> Any:
        sys.path.insert(0, str(self.folder))
        return import_module("_native" if self.real else "_emulated")

    def _sweep(self) -> Sweep:
        arguments = self.arguments
        modern = not self.real or torch.cuda.get_device_capability() >= (8, 0)
        return Sweep(
            networks=[Network(name, self.place) for name in arguments.models],
            batches=arguments.batches,
            fused=arguments.precisions or (PRECISIONS[1:] if modern else ("fp32", "fp16")),
            eager=arguments.eager,
            compiled=arguments.compile,
        )

    def time(self) -> None:
        """Each model and batch replaces its earlier rows, so all that are compared come from one run."""
        for rows in time_sweep(self._core(), self._sweep()):
            for row in rows:
                print(*row.values(), flush=True)
            case = rows[0]["model"], rows[0]["batch"]
            others = [row for row in self.document.get("rows", []) if (row["model"], row["batch"]) != case]
            self.record("rows", others + rows)
        self.record("time", "passed")

    def profile(self) -> None:
        print_profiles(self._core(), self._sweep())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", choices=(*DEFAULT_STEPS, "profile"), nargs="+", default=DEFAULT_STEPS)
    parser.add_argument("--models", nargs="+", default=["ViT_base_patch16_224"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--precisions", nargs="+", help="ours, by default all; PRECISION@KERNEL forces a route")
    parser.add_argument("--eager", choices=DTYPES, nargs="*", default=list(DTYPES), help="timm's precisions")
    parser.add_argument("--compile", choices=DTYPES, nargs="*", default=["fp16"], help="torch.compile's")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks/results", help="a folder")
    parser.add_argument("--rehearse", action="store_true", help=Check.__doc__)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.rehearse and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        environment = runpy.run_path(str(ROOT / "tests/emulation/run.py"))["sanitized_environment"]()
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)
    check, failed = Check(arguments), False
    for step in arguments.steps:
        try:
            getattr(check, step)()
        except Exception as error:  # time on a GPU is scarce, so the other steps still run
            traceback.print_exc()
            check.record(step, f"FAILED: {error}")
            failed = True
    for process in multiprocessing.active_children():
        process.kill()
    print(f"Results are in {check.path}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
