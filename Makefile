# Every target but gpu-check sets up all that it needs in $(VENV). ARGS goes to the program it runs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
RUN := PATH="$(BIN):$$PATH" $(BIN)/python
PYTEST := OPENBLAS_NUM_THREADS=1 $(RUN) -m pytest -q
NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt setup.py pyproject.toml
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cc' -o -name '*.cu')

.PHONY: bench bench-peers sweep test test-cuda test-faults test-precision test-slow test-install test-aarch64 fuzz \
	cuda-build cuda-build-sm70 gpu-check wheel lint format

bench: $(VENV)/.package
	@$(RUN) -m paddle_fused_vit.bench $(ARGS)

bench-peers: $(VENV)/.package $(VENV)/.peers
	@$(RUN) benchmarks/peers.py $(ARGS)

sweep: $(VENV)/.package $(VENV)/.peers
	@$(RUN) benchmarks/sweep.py $(ARGS)

test: test-cuda $(VENV)/.backbones
	$(RUN) tests/emulation/run.py emulated-cpu -n auto --maxprocesses 4
	$(PYTEST) -n auto --maxprocesses 4 $(ARGS)

test-cuda: $(VENV)/.package $(VENV)/.test
	$(RUN) tests/emulation/run.py emulated-gpu -n auto --maxprocesses 4

test-faults: $(VENV)/.package $(VENV)/.test
	$(RUN) tests/emulation/plant_faults.py

# PHOTOS is a folder of photographs.
test-precision: $(VENV)/.package $(VENV)/.test
	$(PYTEST) -s tests/sources/test_precision_bounds.py --photos "$(or $(PHOTOS),$(error Pass PHOTOS=FOLDER))"

test-slow: $(VENV)/.package $(VENV)/.test
	$(INSTALL) 'ray[data]'
	$(PYTEST) -m slow --ignore tests/install $(ARGS)

test-install: $(VENV)/.package $(VENV)/.test
	$(PYTEST) -m '' tests/install $(ARGS)

test-aarch64: $(VENV)/.test
	PATH="$(BIN):$$PATH" bash tests/install/aarch64.sh

fuzz: $(VENV)/.package $(VENV)/.test
	$(RUN) tests/emulation/run.py emulated-cpu -k test_damage --fuzz-rounds 30000
	$(PYTEST) -k test_damage --ignore tests/core --fuzz-rounds 100000

# Needs nvcc 13 and no GPU.
cuda-build: $(VENV)/.package $(VENV)/.test
	$(INSTALL) --no-deps --target build/nvidia -r requirements/cuda-build.txt
	$(INSTALL) --no-deps --target build/oldest-paddle paddlepaddle==3.0.0
	$(PYTEST) -m nvcc tests/install/test_cuda_build.py tests/install/test_gpu_glue.py

# nvcc 13 has dropped V100s, so this takes nvcc 12 from conda-forge with micromamba.
cuda-build-sm70: $(VENV)/.test
	micromamba create --quiet --yes --prefix $(abspath build/cuda12) --override-channels --channel conda-forge \
		cuda-version=12.6 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static libcublas-dev
	$(BIN)/cmake -GNinja -B build/sm70 -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja -DPython_EXECUTABLE=$(BIN)/python \
		-Dpybind11_DIR=$$($(RUN) -m pybind11 --cmakedir) -DFUSED_VIT_CUDA=1 -DCMAKE_CUDA_ARCHITECTURES=70 \
		-DCUDAToolkit_ROOT=$(abspath build/cuda12) -DCMAKE_CUDA_FLAGS=-Xptxas=-warn-spills,-Werror
	$(BIN)/cmake --build build/sm70

# For this Python, without CUDA, and for the glibc of this machine or a newer one.
wheel: $(VENV)/.wheel
	rm -rf build/wheel
	FUSED_VIT_CUDA=0 $(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/wheel
	$(RUN) -m auditwheel repair --wheel-dir dist build/wheel/*.whl

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

lint: $(VENV)/.package $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.test
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(VENV)/.bench $(VENV)/.test $(VENV)/.peers $(VENV)/.wheel: $(VENV)/.%: requirements/%.txt | $(BIN)/uv
	$(INSTALL) -r $<
	@touch $@

$(VENV)/.backbones: requirements/backbones.txt $(VENV)/.test
	$(INSTALL) --no-deps -r $<
	@touch $@

$(VENV)/.package: $(VENV)/.bench $(NATIVE)
	@echo "Compiling the kernels, which takes about a minute."
	$(INSTALL) --no-deps paddleclas==2.6.0
	$(INSTALL) --reinstall-package paddle_fused_vit --editable '.[paddleclas-deps]'
	@touch $@
