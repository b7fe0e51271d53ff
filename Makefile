# Each target sets up its own environment in .venv. PyTorch is not needed: tests that use it skip.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/gnopt demo

# Ranks that outnumber the cores crawl beside other work, so their tests run alone.
test: .venv/installed
	OMP_NUM_THREADS=2 $(BIN)/pytest -n 2 --ignore tests/parallel
	$(BIN)/pytest tests/parallel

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
