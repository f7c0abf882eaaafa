#!/usr/bin/env bash
# Cross-compiles the core and runs its tests under qemu.
# Needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=$PWD/build/aarch64
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

[ -e "$folder/env/bin/python" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$folder/env" \
  --platform linux-aarch64 --override-channels --channel conda-forge python=3.13 numpy pytest
cmake -GNinja -B "$folder/core" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 \
  -DCMAKE_POLICY_DEFAULT_CMP0190=NEW -DFUSED_VIT_CUDA=0 -DPython_EXECUTABLE="$folder/env/bin/python" \
  -DPYBIND11_USE_CROSSCOMPILING=ON -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$folder/core"

rm -rf "$folder/tree" && mkdir "$folder/tree"
git ls-files -z paddle_fused_vit tests pyproject.toml | xargs -0 cp --parents -t "$folder/tree"
cmake --install "$folder/core" --prefix "$folder/tree/paddle_fused_vit/native"
cd "$folder/tree"
PYTHONPATH=. qemu-aarch64 "$folder/env/bin/python" -m pytest -q \
  tests/core/test_encoder.py tests/core/test_program_text.py tests/core/test_layers.py -k 'not (test_ffn or test_attention or random_shapes and not fp32)'
