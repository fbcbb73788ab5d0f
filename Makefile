# Each target sets up what it needs, starting from python3 and make.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench clean

demo: .venv/has-server
	$(BIN)/audit-client demo

test: .venv/has-dev
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-server
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf .venv build dist

.venv/has-server: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[server]'
	touch $@

.venv/has-dev: .venv/has-server
	$(BIN)/pip install --quiet --editable '.[server,dev]'
	touch $@
