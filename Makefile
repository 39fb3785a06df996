PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench

demo: $(VENV)/.run
	$(BIN)/reconvene run --nproc-per-node=4 --max-restarts=3 examples/elastic_lm.py --kill-at=100 $(if $(TEXT),--text "$(TEXT)")

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=3 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev $(VENV)/torchft
	$(BIN)/python -m benchmarks.launch
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.restart
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.goodput
	$(BIN)/python -m benchmarks.healing
	$(BIN)/python -m benchmarks.plugin

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Its own requirements would bring another torch.
$(VENV)/torchft: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@.draft --no-deps torchft==0.2.0
	$(BIN)/python -m pip install --quiet --target $@.draft 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
	mv $@.draft $@

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch,dev]'
	touch $@ $(VENV)/.run
