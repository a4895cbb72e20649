PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test examples lint api

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: add PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

# The test tools and the peers that tests and benchmarks compare with.
.venv/.dev: .venv/.installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/sae train --config configs/demo.toml --out runs/demo --resume

test: .venv/.dev
	OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile

examples: install
	$(BIN)/python docs/run_examples.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

api: .venv/.dev
	$(BIN)/python docs/generate_api.py
