PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup demo lint test benchmark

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

test: lint
	$(BIN)/pytest -q -n 2

benchmark: setup
	$(BIN)/python tools/benchmark.py
