"""Model loading: checkpoints, architectures, LoRA adapters, and the decoder that all families share."""

from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.devices import default_step_tokens, step_tokens
from forkwright.runtime.models.loading import load_runner

__all__ = ["Checkpoint", "default_step_tokens", "load_runner", "step_tokens"]
