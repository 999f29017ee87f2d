PYTHON ?= python3
# The newest JAX needs Python 3.12 or newer; pyenv hides versions that are not active.
NEW_PYTHON ?= $(shell for p in python3.14 python3.13 python3.12 "$$(pyenv root 2>/dev/null)"/versions/3.1[2-9]*/bin/python; \
	do "$$p" -c "" 2>/dev/null && echo "$$p" && break; done)
PYTEST = -m pytest -q -n 2 --dist worksteal

.PHONY: train test test-all test-slow test-h100 test-newest test-gpu parity soak lint \
	gpu-check roofline test-rehearsal

train: .venv/.core
	.venv/bin/jaxmoe train $(ARGS)

parity: .venv/.dev
	.venv/bin/python -m parity $(ARGS)

soak: .venv/.core
	.venv/bin/python scripts/soak.py $(ARGS)

# Installs nothing: it takes the Python at hand, which needs a CUDA extra and the parity one.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

roofline: .venv-h100/.ready
	.venv-h100/bin/python -m benchmarks.roofline $(ARGS)

test: .venv/.dev
	.venv/bin/python $(PYTEST) -m "not slow and not h100 and not gpu"

test-all: test test-slow test-rehearsal test-h100 test-newest

test-slow: .venv/.dev
	.venv/bin/python $(PYTEST) -m "slow and not h100 and not gpu"

test-rehearsal: .venv/.dev
	$(MAKE) gpu-check PYTHON=.venv/bin/python ARGS="--rehearse --out build/rehearsal"

test-h100: .venv-h100/.ready
	.venv-h100/bin/python $(PYTEST) -m h100

test-newest: .venv-newest/.ready
	.venv-newest/bin/python $(PYTEST) -m "not slow and not h100 and not gpu"

test-gpu: .venv-gpu/.ready
	JAX_PLATFORMS=cuda .venv-gpu/bin/python -m pytest -q -m gpu

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e .
	touch $@

.venv/.dev: .venv/.core
	.venv/bin/pip install -q torch==2.13.0 -e ".[dev,parity]"
	touch $@

# XLA's GPU compiler without CUDA's libraries: enough to compile for a device that is not there.
.venv-h100/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-h100
	.venv-h100/bin/pip install -q tokamax -e ".[dev]"
	v=$$(.venv-h100/bin/python -c "import jax; print(jax.__version__)") && .venv-h100/bin/pip install \
		-q --no-deps jax-cuda12-plugin==$$v jax-cuda12-pjrt==$$v nvidia-cuda-nvcc-cu12
	touch $@

.venv-newest/.ready: pyproject.toml
	@test -n "$(NEW_PYTHON)" || { echo "Found no Python 3.12 or newer: set NEW_PYTHON."; exit 1; }
	$(NEW_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q -e ".[dev]"
	touch $@

.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q -e ".[dev,cuda12,parity]"
	touch $@
