PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test lint types benchmark gpu-test gpu-benchmark FORCE

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .lint && $(BIN)/lint-imports ../pyproject.toml --no-cache

types: .lint $(VENV)/.has-dev
	cd .lint && $(BIN)/mypy --config-file ../pyproject.toml -p oodlake

# A forced OpenBLAS core type can halve NumPy's speed.
benchmark: $(VENV)/.has-benchmark
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(SUITES)

gpu-test: $(VENV)/.has-dev
	$(BIN)/pytest -m gpu

gpu-benchmark: $(VENV)/.has-extract
	$(BIN)/python -m benchmarks gpu

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# mypy and import-linter cannot follow the folder mapping of pyproject.toml, so they get links.
.lint: FORCE
	@mkdir -p .lint/oodlake && find .lint -xtype l -delete
	@ln -sfn $(abspath $(wildcard engine/*) metrics data_manifests extract train) .lint/oodlake/
