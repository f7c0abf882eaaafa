"""Compiles and links the real CUDA backend, and reads its machine code. It needs no GPU."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pybind11
import pytest

ROOT = Path(__file__).parents[2]
NVIDIA = ROOT / "build/nvidia/nvidia/cu13"
pytestmark = pytest.mark.nvcc


def configure(folder, *options):
    python = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    return subprocess.run(
        ["cmake", "-GNinja", "-S", ROOT, "-B", folder, *python, *options], capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def build():
    folder, strict = ROOT / "build/cuda", "-Werror=all-warnings -Xptxas=-warn-spills,-warn-lmem-usage,-Werror"
    result = configure(folder, "-DFUSED_VIT_CUDA=1", f"-DFUSED_VIT_CUBLAS={NVIDIA}", f"-DCMAKE_CUDA_FLAGS={strict}")
    assert result.returncode == 0, result.stderr
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder


@cache
def cuobjdump(build, *options):
    environment = os.environ | {"PATH": f"{NVIDIA / 'bin'}:{os.environ['PATH']}"}
    return subprocess.check_output(
        [NVIDIA / "bin/cuobjdump", *options, build / "libfused_vit_core.so"], env=environment, text=True
    )


def test_architectures(build):
    assert set(re.findall(r"sm_\d+a?", cuobjdump(build, "--list-elf"))) == {
        "sm_75",
        "sm_80",
        "sm_86",
        "sm_90",
        "sm_90a",
    }
    assert set(re.findall(r"sm_\d+", cuobjdump(build, "--list-ptx"))) == {"sm_90"}


@pytest.mark.parametrize(
    ("kernel", "instructions"),
    [
        ("gemm_kernel", ["MMA.168", "LDSM.16.M88.4", "LDGSTS.E.BYPASS.128", "STG.E.128"]),
        ("attention_kernel", ["HMMA.16816.F32", "LDSM.16.MT88.4", "LDGSTS.E.BYPASS.128", "STG.E.128"]),
        ("(attention_fma|rows|mean|finish|embed)_kernel", ["LDG.E.128", "STG.E.128"]),
    ],
)
def test_tensor_cores_and_16_byte_accesses(build, kernel, instructions):
    functions = [
        code
        for code in cuobjdump(build, "-sass", "-arch", "sm_80").split("Function : ")
        if re.match(rf"\S*{kernel}", code)
    ]
    assert functions
    for code in functions:
        assert [name for name in instructions if name not in code] == [], code.partition("\n")[0]


def test_int8_runs_on_tensor_cores(build):
    assert "IMMA.16832.S8.S8" in cuobjdump(build, "-sass", "-arch", "sm_80")


def test_hoppers_products_are_waited_for_once_in_a_batch(build):
    """Where ptxas can't keep the sums in place, it waits after every instruction, at half the speed."""
    functions = cuobjdump(build, "-sass", "-arch", "sm_90a").split("Function : ")
    kernels = [code for code in functions if re.match(r"\S*wgmma_", code)]
    assert len(kernels) >= 15
    for code in kernels:
        assert "UTMALDG" in code
        assert 2 * code.count("WARPGROUP.DEPBAR") <= len(re.findall(r"[HI]GMMA", code)), code.partition("\n")[0]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_90"])
def test_registers_leave_room_for_16_warps_on_a_multiprocessor(build, architecture):
    """But for attention on wide heads, whose sums and queries alone take 60 registers or more, and wgmma's tiles."""
    usage = re.findall(r"Function (\S+):\s+REG:(\d+)", cuobjdump(build, "-res-usage", "-arch", architecture))
    assert len(usage) > 30
    crowded = [name for name, registers in usage if 16 * 32 * int(registers) > 1 << 16]
    assert [name for name in crowded if not re.search(r"attention_kernel.*Li(80|96|128)E|wgmma_gemm", name)] == []


def test_it_loads_and_computes_on_a_machine_without_a_gpu(build):
    code = "import _native as core; print(core.cuda_version() // 1000, core.measure_ceiling('fp32') > 0)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=build) == b"13 True\n"


def test_without_cublaslt_the_build_is_for_the_cpu_and_says_why(tmp_path):
    hidden = ["-DCUBLASLT_INCLUDE=OFF"]
    assert (
        "for the CPU only, because nvcc 13 was found, but no cuBLASLt"
        in configure(tmp_path, "-DFUSED_VIT_CUDA=", *hidden).stdout
    )
    assert "FUSED_VIT_CUDA is 1, but" in configure(tmp_path, "-DFUSED_VIT_CUDA=1", *hidden).stderr
