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

# The Triton server that the tests start. It needs an older numpy, and borrows everything else from .venv.
.venv-triton/installed: .venv/installed
	$(PYTHON) -m venv .venv-triton
	if [ "$$(uname -s)" = Linux ]; then .venv-triton/bin/python -m pip install --quiet nvidia-pytriton==0.7.0; fi
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-triton/bin/python -c 'import site; print(site.getsitepackages()[0])')/toolkit.pth"
	touch $@

demo: install
	$(BIN)/rlhf rl --configs sentiment_demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install .venv-triton/installed
	$(BIN)/pytest

test-long: install
	$(BIN)/pytest -m long
