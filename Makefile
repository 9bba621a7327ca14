PYTHON ?= python3
BIN := .venv/bin

# Each test's processes would otherwise compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow pytest lint lock

# Flags go in ARGS: make serve ARGS="--mixed-nodes 1 --port 8080"
serve: .venv/installed
	@exec $(BIN)/splitserve serve $(ARGS)

test:
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow' $(ARGS)

test-slow: .venv/installed-for-slow-tests
	$(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds now.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test,ucx]'
	@touch $@ .venv/installed

.venv/installed-for-slow-tests: .venv/installed-for-tests
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[ray]'
	@touch $@
