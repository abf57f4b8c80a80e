PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install constraints

demo: install
	$(BIN)/forkwright demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# After upgrading packages in .venv: pin what is there now.
constraints:
	echo '# The versions that the tests pass with. Written by `make constraints`.' > constraints.txt
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' >> constraints.txt
