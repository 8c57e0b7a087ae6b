PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo lint test test-long

install: .venv/installed

# torch goes first, so that DeepSpeed's build finds it and nothing else picks its version.
.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/rlhf rl --configs sentiment_demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(BIN)/pytest

test-long: install
	$(BIN)/pytest -m long
