PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
TEST_STAMP := $(VENV)/.installed-$(EXTRAS)

.PHONY: demo federation docs test test-all lint benchmark

demo: $(VENV)/.installed
	$(BIN)/python launch.py --config=configs/quickstart.py

federation: $(VENV)/.installed-flower
	$(BIN)/python examples/federation/demo.py

test: $(TEST_STAMP)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(PYTEST_ARGS)

test-all: $(TEST_STAMP)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(PYTEST_ARGS)

docs: $(VENV)/.installed-docs
	$(BIN)/python -m mkdocs build --strict

lint: $(TEST_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@ $(VENV)/.installed

# Uses the environment that you are in, since that has the JAX for your accelerator.
benchmark:
	$(PYTHON) benchmarks/throughput.py --json runs/benchmarks/throughput.json
	$(PYTHON) benchmarks/whole_run.py --json runs/benchmarks/whole_run.json
