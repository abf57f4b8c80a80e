"""From a model's name to a runner: its checkpoint, its architecture and the one decoder."""

from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.loading import default_step_tokens, load_runner

__all__ = ["Checkpoint", "default_step_tokens", "load_runner"]
