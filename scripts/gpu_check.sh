#!/bin/sh
# Checks and times the GPU path, with the machine's own torch, Triton and transformers. It needs no network:
# what else is missing comes from build/wheels, which `make gpu-wheels` fills on a machine that has one.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
if [ -d build/wheels ]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/site build/wheels/*.whl
fi
export PYTHONPATH="$PWD/build/site:$PWD" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
# The machine's other pytest plugins, and warnings from other versions of libraries, must not fail the tests.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_ADDOPTS="-p xdist -p timeout -n ${WORKERS:-8} -W default --tb=short"
exec "$python" -m benchmarks.gpu_check
