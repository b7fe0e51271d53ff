# Each target sets up its own environment in .venv. PyTorch is not needed: tests that use it skip.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/gnopt demo

test: .venv/installed
	OMP_NUM_THREADS=2 $(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed
	$(BIN)/pip install --quiet --editable ".[lint]"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[mpich,test]"
	touch $@
