"""Scripts as one padded batch for transformers' `generate`, in fp32."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forkwright.cli.bench.figures import Timing
from forkwright.cli.bench.workloads import SAMPLING, Script


class Baseline:
    name = "transformers"

    def __init__(self, model: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def run(self, scripts: list[Script]) -> list[Timing] | None:
        """None for scripts with schemas or forks, which `generate` has no way to run."""
        asks = [ask for script in scripts for stage in script.stages for ask in stage]
        if len(asks) > len(scripts) or any(ask.schema for ask in asks):
            return None
        clock, length = _Clock(), asks[0].max_tokens
        inputs = self._tokenizer([ask.text for ask in asks], return_tensors="pt", padding=True)
        self._model.generate(
            **inputs,
            **{name: SAMPLING[name] for name in ("temperature", "top_k", "top_p")},
            do_sample=True,
            min_new_tokens=length,
            max_new_tokens=length,
            streamer=clock,
        )
        steps = clock.timing.arrivals[1:]  # The first thing put is the prompt.
        return [Timing(clock.timing.asked, steps, int(row.sum()), length) for row in inputs["attention_mask"]]

    def close(self) -> None:
        del self._model


class _Clock:
    """A streamer, as `generate` understands one."""

    def __init__(self) -> None:
        self.timing = Timing()

    def put(self, tokens: torch.Tensor) -> None:
        self.timing.mark()

    def end(self) -> None:
        pass
