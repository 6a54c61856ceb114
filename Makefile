PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# Overrides for train and the milestones: make train ARGS="model=simple_cnn seed=1"
ARGS ?=

.PHONY: train test test-slurm lint install milestones bench

train: .venv/.installed
	$(BIN)/python train.py $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -q

test-slurm: .venv/.installed-dev
	TEST_SLURM=1 scripts/with_slurm.sh $(BIN)/pytest -q tests/test_slurm.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

milestones: .venv/.installed
	$(BIN)/classlab milestones $(ARGS)

milestone-%: .venv/.installed
	$(BIN)/classlab milestones $* $(ARGS)

bench: .venv/.installed-bench
	$(BIN)/python benchmarks/bench.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@ .venv/.installed
