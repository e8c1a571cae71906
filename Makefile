PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup demo lint test test-core test-ascend test-ascend-all test-vllm test-vllm-ascend \
	test-vllm-ascend-all test-vllm-ascend-0.23 test-vllm-ascend-0.30 test-vllm-0.36 \
	test-vllm-ascend-stable test-triton test-triton-all test-npu test-environments \
	test-environments-all test-core-oldest test-core-newest test-state test-aarch64 families benchmark

setup: .venv/.ready

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	@export GRAPH_CACHE_DIR=$$(mktemp -d) && trap 'rm -rf "$$GRAPH_CACHE_DIR"' EXIT && \
	echo '== Cold start: trace, compile, check and store' && \
	$(BIN)/graph-cache warm --model '$(MODEL)' --batch-sizes 1,2,4,8 && \
	echo '== Warm start: a new process loads every graph' && \
	$(BIN)/graph-cache generate --model '$(MODEL)' --batch-sizes 1,2,4,8 --prompt Hello && \
	echo '== The cache' && \
	$(BIN)/graph-cache list && \
	$(BIN)/graph-cache prune --max-size 1GB

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint test-core test-ascend

test-core: setup
	$(BIN)/pytest -q -n 2

test-ascend: setup
	tests/ascend/run $(BIN)/pytest -q -n 2 tests/ascend

test-ascend-all: setup
	tests/ascend/run $(BIN)/pytest -q -n 2 tests/ascend -m 'long or not long'

# `graph-cache run` on the vendor's real Triton. The longer tests have 8 pods and 200 kills.
test-triton: setup
	tests/ascend/run --real-triton $(BIN)/pytest -q tests/with_triton

test-triton-all: setup
	tests/ascend/run --real-triton $(BIN)/pytest -q tests/with_triton -m 'long or not long'

# Random models that hold and change state, against eager. Another SEED gives other models.
test-state: setup
	EXAMPLES=5000 $(BIN)/pytest -q tests/test_state.py -k anywhere

# vLLM's build without a device, as Ascend users install it.
.venv-vllm/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet torch==2.13.0 wheel 'setuptools>=77.0.3,<81' \
		setuptools-scm setuptools-rust packaging jinja2
	CARGO=/bin/false RUSTC=/bin/false VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.35.0 \
		.venv-vllm/bin/pip install --quiet --no-build-isolation --no-binary vllm \
		vllm==0.35.0 torch==2.13.0 transformers==5.19.0
	.venv-vllm/bin/pip install --quiet --editable . hypothesis pytest pytest-xdist \
		decorator scipy
	.venv-vllm/bin/pip uninstall --quiet --yes triton
	touch $@

test-vllm: .venv-vllm/.ready
	.venv-vllm/bin/pytest -q -n 2 tests/with_vllm

# The real vllm-ascend, on the mock NPU.
test-vllm-ascend: .venv-vllm/.ready
	tests/ascend/run .venv-vllm/bin/pytest -q -n 2 tests/with_vllm_ascend

test-vllm-ascend-all: .venv-vllm/.ready
	tests/ascend/run .venv-vllm/bin/pytest -q -n 2 tests/with_vllm_ascend -m 'long or not long'

# The earlier releases, and vLLM 0.36 as one that graph mode does not know. Needs micromamba.
.PRECIOUS: .venv-vllm-%/.ready
.venv-vllm-%/.ready: pyproject.toml tests/environments/create-vllm
	tests/environments/create-vllm $*
	touch $@

test-vllm-ascend-0.23 test-vllm-ascend-0.30: test-vllm-ascend-%: .venv-vllm-%/.ready
	tests/ascend/run .venv-vllm-$*/bin/pytest -q -n 2 tests/with_vllm_ascend -m 'long or not long'

test-vllm-0.36: .venv-vllm-0.36/.ready
	tests/ascend/run .venv-vllm-0.36/bin/pytest -q tests/with_vllm_ascend/test_untested_release.py

# The commands of docs/vllm.md, on the newest stable release.
test-vllm-ascend-stable: .venv-vllm-0.23/.ready
	tests/ascend/run .venv-vllm-0.23/bin/pytest -q -m long tests/with_vllm_ascend/test_docs.py

# Every family of the newest transformers, on the CPU and on the mock NPU. Writes docs/families.md.
families:
	$(PYTHON) -m venv .venv-families
	.venv-families/bin/pip install --quiet --upgrade --editable . torch==2.13.0 transformers \
		attrs decorator protobuf scipy
	tests/ascend/run .venv-families/bin/python tools/families.py

# On a machine with an NPU, in the environment that has torch-npu and pytest.
test-npu:
	$(PYTHON) -m pytest -q -m npu tests/test_npu.py

# The main job from an installed wheel, beside the oldest and the newest releases. Needs micromamba.
test-environments: test-environment-oldest test-environment-newest

test-environment-%:
	PYTHON=$(PYTHON) tests/environments/create $*
	.venv-$*/bin/pytest -q --confcutdir tests/environments tests/environments

# Also the core suite in both, the mock NPU on the oldest, and the newest torch of all, which brings
# gigabytes of CUDA on x86.
test-environments-all: test-core-oldest test-core-newest test-environment-newest-torch
	tests/ascend/run .venv-oldest/bin/pytest -q -n 2 tests/ascend

test-core-oldest test-core-newest: test-core-%: test-environment-%
	.venv-$*/bin/python -m pip install --quiet "$$(echo .venv-$*/dist/*.whl)[test]"
	.venv-$*/bin/pytest -q -n 2

# The CPU kernels, built for Kunpeng and emulated. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64:
	mkdir -p build
	aarch64-linux-gnu-g++ -O2 -std=c++20 -fopenmp -ffp-contract=fast -mcpu=tsv110 \
		-Igraph_backend/kernels/cpu tests/aarch64/check_kernels.cpp -o build/check_kernels
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/check_kernels

# Python's byte code is written first, as an install does and the peers have it.
benchmark: setup
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python -m compileall -q graph_backend
	$(BIN)/python tools/benchmark runner --model '$(MODEL)' --output docs/benchmark.json
	$(BIN)/python tools/benchmark/chart.py docs/benchmark.json docs/benchmark.svg
	$(BIN)/python tools/benchmark/tables.py
