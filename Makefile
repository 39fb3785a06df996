PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench

demo: $(VENV)/.run
	$(BIN)/reconvene run --nproc-per-node=4 examples/train_lm.py $(if $(TEXT),--text "$(TEXT)")

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=3 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.launch
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.restart
	$(BIN)/python -m benchmarks.scale

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch,dev]'
	touch $@ $(VENV)/.run
