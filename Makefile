PYTHON ?= python3
BIN := .venv/bin
TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Container images often set this. Every process that a test starts would then compile torch from source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-arm warm integrations lint install constraints gpu-check gpu-wheels

demo: install
	$(BIN)/forkwright demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

test-arm: install
	tests/arm/run --timeout 0 --ignore tests/kernels/triton tests/kernels

# Download the tests' model, and compile bytecode, and fill the tests' start cache. Each test process would
# otherwise start by doing the same work, side by side.
warm: install
	FORKWRIGHT_START_CACHE=.start_cache $(BIN)/python -c 'import forkwright as fw; fw.Runtime("$(TEST_MODEL)", device="cpu").close()'

# Other libraries' clients against a real server. Not part of CI.
integrations: install .venv-integrations/installed
	.venv-integrations/bin/pytest tests/integrations

.venv-integrations/installed: tests/integrations/requirements.txt
	$(PYTHON) -m venv .venv-integrations
	.venv-integrations/bin/pip install --quiet --requirement $<
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The playground is plain JavaScript, with its types in comments. Only this needs Node.js.
lint-playground:
	npx --yes --package typescript@7.1.2 tsc --project tests/playground
	npx --yes @biomejs/biome@2.6.12 check

gpu-check: install
	PYTHON=$(BIN)/python scripts/gpu_check.sh

# For a GPU machine without a network. pip matches platform tags exactly.
GPU_PYTHON ?= 3.12
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		$(foreach tag,_2_31 _2_28 _2_17 2014,--platform manylinux$(tag)_x86_64) \
		--constraint constraints.txt --requirement scripts/gpu_wheels.txt --dest build/wheels

install: .venv/installed

# uv installs many times faster than pip, but ignores pip's settings, which often choose a build of torch.
# So pip fetches torch, and uv installs that file.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip download --quiet --constraint constraints.txt --no-deps --dest .venv/wheels torch uv
	$(BIN)/pip install --quiet --no-index .venv/wheels/uv-*.whl
	$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt \
		--editable '.[dev]' .venv/wheels/torch-*.whl
	rm -r .venv/wheels
	touch $@

# After upgrading packages in .venv: pin what is there now. Triton is left to torch, whose CUDA build pins it.
constraints:
	echo '# The versions that the tests pass with. Written by `make constraints`.' > constraints.txt
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip --exclude setuptools --exclude triton \
		| sed 's/+cpu$$//' >> constraints.txt
