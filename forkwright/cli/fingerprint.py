"""What decides an engine's results: the model's files, and some of the runtime's options.

A batch records this fingerprint, and resumes only on an engine that has the same. A server reports its own.
"""

import hashlib
from typing import Any

from forkwright.hub.digests import content_digests, model_files
from forkwright.runtime.options import RuntimeOptions

NEUTRAL_OPTIONS = {
    "adapters",  # A request that names none runs on the base model.
    "cache_dir",
    "cache_dir_gb",
    "draft",
    "host_cache_tokens",
    "kv_cache_tokens",
    "pipeline_parallel",
    "prefix_cache",
    "step_tokens",
    "threads",
}
"""The options that change only speed and capacity. Any other is taken to change results."""

_DEFAULT_KERNELS = {"cpu": "cpu", "cuda": "triton"}


def fingerprint(model: str, options: RuntimeOptions) -> dict[str, Any]:
    """Call it once the model has loaded, so that a model from the hub is in the cache."""
    digests = content_digests(model_files(model))
    # A model that only the replicas of a Ray cluster have is identified by its name.
    return {"model": hashlib.sha256(repr(digests or model).encode()).hexdigest()} | result_flags(options)


def result_flags(options: RuntimeOptions) -> dict[str, Any]:
    """The options that can change a result, by flag. Naming a default is no change."""
    from forkwright.runtime.models.devices import device_name

    device = device_name(options).partition(":")[0]
    kernels = options.kernels or _DEFAULT_KERNELS.get(device, "reference")
    values = vars(options) | {
        "device": device,
        "kernels": kernels,
        "activations": options.activations or "int8",
    }
    return {f"--{name.replace('_', '-')}": values[name] for name in values if name not in NEUTRAL_OPTIONS}
