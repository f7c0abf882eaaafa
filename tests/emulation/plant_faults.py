"""Plants one fault at a time in a copy of the CUDA sources. The emulated tests must catch each."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from run import ROOT, build, run_tests

# (file, a pattern that must match, what its first match becomes)
FAULTS = {
    "no barrier before a stage is refilled": ("kernels/gemm.cu", r"__syncthreads\(\);", ""),
    "waits for one copy too few": ("kernels/gemm.cu", r"wait_for_copies<kStages - 2>", "wait_for_copies<kStages - 1>"),
    "stores a row past the end": ("kernels/gemm.cu", r"if \(row < job.rows\) store", "if (row <= job.rows) store"),
    "values are not transposed": ("kernels/attention.cu", r"load_matrices_transposed", "load_matrices"),
    "no barrier before keys are refetched": ("kernels/attention.cu", r"__syncthreads\(\);  // this stage", "//"),
    "a faulty split is accepted": ("cublas.cc", r"splits <= 1", "splits >= 1"),
    "the residual is overwritten": ("cublas.cc", r"adds \? one : &zero", "adds ? &zero : &zero"),
    "reads the next image's keys": ("kernels/attention.cu", r"valid = token < job.keys", "valid = token <= job.keys"),
    "a low plane is left out": ("kernels/attention.cu", r"term = 2 \* Planes - 2", "term = Planes - 1"),
    "no barrier before keys are replaced": ("kernels/attention_fma.cu", r"__syncthreads\(\);", ""),
    "a misaligned vector load": ("kernels/chunk.h", r" && address % 16 == 0", " && address % 4 == 0"),
    "padding enters the variance": ("kernels/layer_norm.cu", r"value - mean : 0.0f", "value - mean : -mean"),
    "no barrier before a row's warps are combined": ("kernels/layer_norm.cu", r"__syncthreads\(\);", ""),
    "cuBLASLt is not told to transpose": ("cublas.cc", r"CUBLAS_OP_T", "CUBLAS_OP_N"),
    "the deferred residual is not written back": ("primitives.cc", r"\? in.storage : nullptr", "? nullptr : nullptr"),
    "an add stays pending before a mean": ("primitives.cc", r"  finish_pending\(in\);", ""),
}


def main():
    missed = []
    with tempfile.TemporaryDirectory() as name:
        tree = Path(name)
        for folder in ("csrc", "cmake"):
            shutil.copytree(ROOT / folder, tree / folder)

        def passes():
            return run_tests("emulated-gpu", build(tree, tree / "build"), "-x", capture_output=True).returncode == 0

        assert passes(), "the tests fail without any fault"
        for fault, (file, pattern, replacement) in FAULTS.items():
            path = tree / "csrc/cuda" / file
            source = path.read_text()
            planted, count = re.subn(pattern, replacement, source, count=1)
            assert count, f"{pattern} is no longer in {file}"
            path.write_text(planted)
            missed += [fault] * passes()
            print(f"{'MISSED' if fault in missed else 'caught'}: {fault}", flush=True)
            path.write_text(source)
    return len(missed)


if __name__ == "__main__":
    sys.exit(main())
