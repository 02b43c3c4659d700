PYTHON ?= python3
BIN := .venv/bin
TESTS ?= not slow

.PHONY: install demo test lint constraints

install: .venv/installed

demo: install
	@$(BIN)/python -m pipeline.demo

# `make test TESTS=` also runs the slow tests, as CI does.
test: .venv/installed-dev lint
	$(BIN)/pytest -q -m "$(TESTS)"

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pin what a fresh install resolves to today.
constraints:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/pip install --quiet --editable '.[dev]'
	build/pins/bin/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv: a few minutes, and about 7 GB"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed
