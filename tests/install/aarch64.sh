#!/usr/bin/env bash
# Cross-compiles the core and runs its tests under qemu.
# Needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=$PWD/build/aarch64
version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')

[ -d "$folder/env" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$folder/env" \
  --platform linux-aarch64 --override-channels --channel conda-forge "python=$version" numpy pytest
cmake -GNinja -B "$folder/core" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DFUSED_VIT_CUDA=0 -DPython_EXECUTABLE="$(command -v python)" \
  -DPython_INCLUDE_DIR="$folder/env/include/python$version" -DPYTHON_MODULE_EXTENSION=.so \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$folder/core"

rm -rf "$folder/tree" && mkdir "$folder/tree"
git ls-files -z paddle_fused_vit tests pyproject.toml | xargs -0 cp --parents -t "$folder/tree"
cmake --install "$folder/core" --prefix "$folder/tree/paddle_fused_vit/native"
cd "$folder/tree"
mv paddle_fused_vit/native/_native*.so _native.so && mv _native.so paddle_fused_vit/native/
PYTHONPATH=. qemu-aarch64 -L /usr/aarch64-linux-gnu "$folder/env/bin/python" -m pytest -q \
  tests/core/test_encoder.py tests/core/test_descriptions.py tests/core/test_stages.py -k 'not (test_ffn or test_attention)'
