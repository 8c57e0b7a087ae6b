PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A worker for each core. Threads that spin while they wait would take the other workers' time.
# Many containers forbid bytecode files, and then each process that a test starts would compile the source again.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
# Lets another environment import what it lacks from .venv.
BORROW = $(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/toolkit.pth"

.PHONY: install demo pins lint test test-unit test-long test-oldest gpu-check bench bench-learning

install: .venv/installed

# torch goes first, so that DeepSpeed's build finds it and nothing else picks its version.
.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@

# The Triton server that the tests start. It needs an older numpy, and borrows everything else from .venv.
# It exists only for Linux, and that numpy only up to Python 3.12. Elsewhere its tests skip.
.venv-triton/installed: .venv/installed
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/python -m pip install --quiet \
		'nvidia-pytriton==0.7.0; sys_platform == "linux" and python_version < "3.13"'
	$(BORROW)
	touch $@

demo: install
	$(BIN)/rlhf rl --configs sentiment_demo --overwrite true

pins: install
	.ci/resolve-pins

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install .venv-triton/installed
	$(PYTEST)

test-unit: install
	$(PYTEST) tests/unit

test-long: install .venv-trl/installed .venv-llama/installed .venv-verifiers/installed test-oldest
	$(PIP) --editable '.[openenv,reasoning-gym]' langchain-openai langgraph openai-agents smolagents
	$(BIN)/pytest -m long
	.venv-verifiers/bin/python -m pytest -m long tests/integration/test_verifiers.py

# verifiers needs an older OpenAI client than the frameworks do.
.venv-verifiers/installed: .venv/installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "$$(sed -n 's/^verifiers = //p' setup.cfg)"
	$(BORROW)
	touch $@

# The code that depends most on torch's version, on the oldest torch that setup.cfg allows.
test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST) -m 'long or not long' tests/unit/backends/cuda \
		$(addprefix tests/integration/test_,selftest.py simulated_gpu.py gpu_sizes.py)
	$(PYTEST) tests/unit/backends/cpu tests/unit/models tests/unit/rollout tests/integration/test_ranks.py

.venv-oldest/installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "torch==$$(sed -n 's/^ *torch>=\([0-9.]*\).*/\1/p' setup.cfg).*"
	$(@D)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

# A real server for the judge, and the package that writes its model files.
.venv-llama/installed: | .venv/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge llama.cpp
	$(PIP) --no-deps --target $(@D)/python gguf
	touch $@

gpu-check: install
	$(BIN)/pytest tests/gpu -m long --capture=no

# 1.12.0 is TRL's last release with PPO. The other trainers are timed against its newest.
.venv-trl-ppo/installed: TRL = trl==1.12.0
.venv-trl/installed: TRL = trl
.venv-trl-ppo/installed .venv-trl/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt torch
	$(@D)/bin/python -m pip install --quiet $(TRL) peft pillow
	touch $@

bench: install .venv-trl-ppo/installed .venv-trl/installed
	$(BIN)/python benchmarks/run.py $(BENCH)

bench-learning: install
	$(BIN)/python benchmarks/learning.py $(BENCH)
