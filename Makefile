PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo sweep test

demo: $(VENV)/installed
	$(BIN)/fusee generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France, and what is it known for?"

sweep: $(VENV)/installed
	$(BIN)/python -m tests.sweep docs/models.md

test: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadfile

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
