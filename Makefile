PYTHON ?= python3
# The first of these Pythons that runs. pyenv hides versions that are not active.
first_python = $(shell for p in $(1) "$$(pyenv root 2>/dev/null)"/versions/$(2)*/bin/python; \
	do "$$p" -c "" 2>/dev/null && echo "$$p" && break; done)
# The newest JAX needs Python 3.12 or newer.
NEW_PYTHON ?= $(call first_python,python3.14 python3.13 python3.12,3.1[2-9])
FLOOR_PYTHON ?= $(call first_python,python3.12,3.12)
# PyPI's PyTorch is built for CUDA 13.
CUDA ?= cuda13
PYTEST = -m pytest -q -n 2 --dist worksteal
QUICK = not slow and not h100 and not gpu
# Many images set this. Each process would then compile JAX's and PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all test-slow test-h100 test-newest test-gpu parity soak lint \
	gpu-check roofline kernels test-rehearsal test-floors test-shapes docs \
	test-full full-tests full-parity full-newest full-h100-newest full-plan full-fits

train: .venv/.core
	.venv/bin/jaxmoe train $(ARGS)

parity: .venv/.dev
	.venv/bin/python -m parity $(ARGS)

soak: .venv/.core
	.venv/bin/python scripts/soak.py $(ARGS)

# Installs nothing: $(PYTHON) must already have a CUDA extra and the parity extra.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

roofline: .venv-h100/.ready
	.venv-h100/bin/python -m benchmarks.roofline $(ARGS)

kernels: .venv-h100/.ready
	.venv-h100/bin/python -m benchmarks.kernels $(ARGS)

docs: .venv/.docs
	.venv/bin/mkdocs build

test: .venv/.dev
	.venv/bin/python $(PYTEST) --doctest-modules jaxmoe
	.venv/bin/python $(PYTEST) -m "$(QUICK)"

# What CI runs. The longest comes first, so that with `make -j2` both jobs end at about one time.
test-all: test-slow test test-h100 test-newest test-shapes

# What CI leaves out, except for `test-gpu`.
test-full: full-tests test-rehearsal test-floors full-parity full-newest full-h100-newest \
	full-plan full-fits kernels roofline soak

# A sample that reaches the kernels, routing, dispatch, layers, trainer and models.
SHAPE_TESTS = tests/test_shapes.py tests/routing/test_routers.py tests/dispatch \
	tests/kernels/test_cross_entropy.py tests/kernels/test_triton.py tests/layers/test_moe.py \
	tests/models/test_transformer.py

test-shapes: .venv/.dev
	.venv/bin/python $(PYTEST) -p tests.shapes -m "not slow" $(SHAPE_TESTS)

test-slow: .venv/.dev
	.venv/bin/python $(PYTEST) -m "slow and not full and not h100 and not gpu"

test-rehearsal: .venv/.dev
	$(MAKE) gpu-check PYTHON=.venv/bin/python ARGS="--rehearse --out build/rehearsal"

# These environments have no PyTorch. Any other missing module fails its test.
NO_TORCH = torch|transformers|trl

# Each file goes to one worker, since its tests share compiled steps.
test-h100: .venv-h100/.ready
	.venv-h100/bin/python $(PYTEST) --dist loadfile -m "h100 and not full" \
		--allowed-skips="$(NO_TORCH)|below JAX 0.12"

# The tests that depend most on JAX and Flax: the rewrites, remat, the planner and the kernels.
NEWEST_TESTS = tests/test_jax_internals.py tests/dispatch tests/checkpoint/test_resume.py \
	tests/kernels/test_adapters.py tests/kernels/test_cross_entropy.py \
	tests/experiments/plan/test_plan.py tests/layers/test_stack.py \
	tests/layers/test_experts_in_stack.py tests/layers/test_offload.py \
	tests/training/test_one_device.py \
	tests/training/test_programs.py::test_stage_3_holds_no_more_gathered_blocks_as_depth_grows \
	tests/training/test_programs.py::test_without_recomputation_stage_3_gathers_weights_again_but_not_tokens

test-newest: .venv-newest/.ready
	.venv-newest/bin/python $(PYTEST) -m "$(QUICK)" --allowed-skips="$(NO_TORCH)" $(NEWEST_TESTS)

# A sample that uses each library of FLOORS, and the start of `make gpu-check` on such an image.
test-floors: .venv-floors/.ready
	.venv-floors/bin/python $(PYTEST) -m "not slow" tests/parity_suite tests/models/hf/test_families.py \
		tests/checkpoint/test_resume.py tests/experiments/config/test_build.py \
		tests/test_jax_internals.py
	$(MAKE) gpu-check PYTHON=.venv-floors/bin/python \
		ARGS="--rehearse --only kernels --only step --out build/rehearsal-floors"

full-tests: .venv/.dev .venv-h100/.ready
	.venv/bin/python $(PYTEST) -m "full and not h100"
	.venv-h100/bin/python $(PYTEST) --dist loadfile -m "full and h100" --allowed-skips="$(NO_TORCH)"

# Every parity case, every mesh of up to 8 devices, and every model family's expensive checks.
full-parity: .venv/.dev
	PARITY_FULL=1 .venv/bin/python $(PYTEST) tests/parity_suite/test_cases.py \
		tests/parity_suite/test_faults.py \
		tests/training/test_promise.py tests/models/test_generation.py \
		tests/models/hf/test_families.py tests/models/hf/test_peft.py

full-newest: .venv-newest/.ready
	.venv-newest/bin/python $(PYTEST) -m "$(QUICK)"

# The kernels through the newest XLA's GPU compiler, and with the newest Tokamax.
full-h100-newest: .venv-h100-newest/.ready
	.venv-h100-newest/bin/python $(PYTEST) --allowed-skips="$(NO_TORCH)" \
		tests/h100/test_kernels.py tests/h100/test_lowering.py tests/h100/test_mosaic_attention.py \
		tests/h100/test_offload.py

full-plan: .venv-h100/.ready
	.venv-h100/bin/python -m benchmarks.check_plan h100
	.venv-h100/bin/python -m benchmarks.check_plan cpu

full-fits: .venv-h100/.ready
	.venv-h100/bin/python -m benchmarks.fits qwen3-128k
	.venv-h100/bin/python -m benchmarks.fits deepseek-v3
	set -e; for name in qwen3-24gb qwen3-12gb gpt-oss-20b-16gb gpt-oss-120b-80gb \
		granite-4-h-tiny granite-4-h-small gemma-4-26b-a4b gemma-4-31b nemotron-3-nano \
		nemotron-3-super qwen3.8-flash-next; do \
		.venv-h100/bin/python -m benchmarks.fits $$name; done

test-gpu: .venv-gpu/.ready
	JAX_PLATFORMS=cuda .venv-gpu/bin/python -m pytest -q -m gpu

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-compile -e .
	touch $@

.venv/.docs: .venv/.core
	.venv/bin/pip install -q -e ".[docs]"
	touch $@

.venv/.dev: .venv/.core
	.venv/bin/pip install -q --no-compile torch==2.13.0 -e ".[dev,docs,parity,peers]"
	touch $@

# XLA's GPU compiler without CUDA's libraries: enough to compile for a GPU that is not present.
define install_gpu_compiler
$(1) -m venv $(@D)
$(@D)/bin/pip install -q --no-compile tokamax -e ".[dev]"
v=$$($(@D)/bin/python -c "import jax; print(jax.__version__)") && $(@D)/bin/pip install -q \
	--no-deps jax-cuda12-plugin==$$v jax-cuda12-pjrt==$$v nvidia-cuda-nvcc-cu12 nvidia-cuda-nvdisasm
touch $@
endef

.venv-h100/.ready: pyproject.toml
	$(call install_gpu_compiler,$(PYTHON))

.venv-h100-newest/.ready: pyproject.toml
	@test -n "$(NEW_PYTHON)" || { echo "Found no Python 3.12 or newer: set NEW_PYTHON."; exit 1; }
	$(call install_gpu_compiler,$(NEW_PYTHON))

.venv-newest/.ready: pyproject.toml
	@test -n "$(NEW_PYTHON)" || { echo "Found no Python 3.12 or newer: set NEW_PYTHON."; exit 1; }
	$(NEW_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --no-compile -e ".[dev]"
	touch $@

# The versions of a stock GPU image. All but JAX's are the lowest that pyproject.toml allows.
FLOORS = jax==0.11.2 torch==2.11.0 transformers==5.17.0 optax==0.2.8 orbax-checkpoint==0.12.6

.venv-floors/.ready: pyproject.toml
	@test -n "$(FLOOR_PYTHON)" || { echo "Found no Python 3.12: set FLOOR_PYTHON."; exit 1; }
	$(FLOOR_PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install -q --no-compile $(FLOORS) -e ".[dev,parity]"
	touch $@

.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q -e ".[dev,$(CUDA),parity]"
	touch $@
