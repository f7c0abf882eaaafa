"""The Paddle op's GPU branch, with CUDA's headers but no GPU and no GPU build of Paddle."""

import ctypes
import json
import os
import shlex
import subprocess
from pathlib import Path

import paddle
import pytest
from test_cuda_build import NVIDIA, ROOT, configure

from paddle_fused_vit.nn import op_cache

pytestmark = pytest.mark.nvcc


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """NVIDIA's wheels share a folder, which may have the runtime's headers of another version."""
    folder = tmp_path_factory.mktemp("site") / "nvidia/cu13"
    (folder / "include").mkdir(parents=True)
    (folder / "lib").symlink_to(NVIDIA / "lib")
    for header in (NVIDIA / "include").iterdir():
        (folder / "include" / header.name).symlink_to(header)
    (folder / "include/cuda_runtime.h").unlink(missing_ok=True)
    (folder / "include/cuda_runtime.h").write_text("#error The wheel hides the toolkit.")
    return folder


def gpu_command(wheel, output=Path(os.devnull), paddle_folder=op_cache._PADDLE):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(NVIDIA.parents[1])
        patch.syspath_prepend(wheel.parents[1])
        patch.setattr(paddle.version, "cuda", lambda: "13.0")
        patch.setattr(op_cache, "_PADDLE", paddle_folder)
        return op_cache.compile_command(output, for_gpu=True)


@pytest.mark.parametrize("folder", [ROOT / "build/oldest-paddle/paddle", op_cache._PADDLE], ids=["oldest", "newest"])
def test_it_compiles_against_paddle(wheel, folder):
    subprocess.run([*gpu_command(wheel, paddle_folder=folder), "-fsyntax-only"], check=True)


def test_a_toolkit_among_the_systems_headers_comes_before_the_wheels(wheel):
    """As Debian's is. The compiler ignores -I for such a folder."""
    flags = [part for part in gpu_command(wheel) if part.startswith(("-I", "-i"))]
    command = [*op_cache.compiler(), f"-isystem{op_cache._toolkit_headers()}", *flags, "-M", "-xc++", "-"]
    subprocess.run(command, input=b"#include <cuda_runtime.h>", stdout=subprocess.DEVNULL, check=True)


def test_the_core_takes_the_toolkits_headers_before_the_wheels(wheel, tmp_path):
    options = ["-DFUSED_VIT_CUDA=1", "-DCMAKE_CUDA_ARCHITECTURES=80", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    result = configure(tmp_path, *options, f"-DFUSED_VIT_CUBLAS={wheel}")
    assert result.returncode == 0, result.stderr
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    (command,) = (entry["command"] for entry in entries if entry["file"].endswith("cuda/cublas.cc"))
    subprocess.run([*shlex.split(command), "-M"], cwd=tmp_path, check=True)


@pytest.fixture(scope="module")
def run_op(wheel, tmp_path_factory):
    path, source = tmp_path_factory.mktemp("two_gpus") / "two_gpus.so", Path(__file__).with_name("two_gpus.cc")
    command = [source if part.endswith("ops.cc") else part for part in gpu_command(wheel, path)]
    # The stand-ins must win over Paddle's and the core's own functions.
    subprocess.run([*command, "-Wl,-Bsymbolic"], check=True)
    function = ctypes.CDLL(str(path)).run_op
    function.restype = ctypes.c_char_p
    return lambda weights, x, captured=False: function(weights.encode(), x.encode(), captured).decode().splitlines()


@pytest.mark.parametrize("gpu", [0, 1])
def test_all_of_a_call_is_on_the_weights_gpu_and_its_stream(run_op, gpu):
    *reads, run, after = run_op(f"gpu{gpu}", f"gpu{gpu}")
    stream = f"stream {gpu}"
    assert (
        reads == [f"checksums into gpu{gpu} on {stream}", f"copy gpu{gpu} to cpu on {stream}", f"wait for {stream}"] * 3
    )
    assert run == f"run gpu{gpu} and gpu{gpu} into gpu{gpu} with gpu{gpu} workspace on {stream}"
    assert after == "gpu0 is current"


@pytest.mark.parametrize("host", ["pinned", "cpu"])
def test_inputs_in_host_memory_go_to_the_weights(run_op, host):
    steps = run_op("gpu1", host)
    assert steps[:4] == [f"copy {host} to gpu1 on stream 1", "wait for stream 1"] * 2
    assert steps[4:] == run_op("gpu1", "gpu1")
    assert "can't capture an input in host memory" in "".join(run_op("gpu1", host, captured=True))


def test_a_model_on_the_cpu_takes_pinned_inputs(run_op):
    assert "run cpu and cpu into cpu with no workspace on no stream" in run_op("cpu", "pinned")


def test_an_input_on_another_gpu_is_refused(run_op):
    steps = run_op("gpu1", "gpu0")
    assert "is on Place(gpu:0), but the model is on Place(gpu:1)" in "".join(steps)
    assert steps[-1] == "gpu0 is current"
