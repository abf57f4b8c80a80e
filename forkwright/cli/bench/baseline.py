"""The baseline target: runs scripts as one padded batch through transformers' `generate`, in fp32."""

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
        """Returns None for scripts with schemas or forks, which `generate` cannot run."""
        requests = [request for script in scripts for stage in script.stages for request in stage]
        if len(requests) > len(scripts) or any(request.schema for request in requests):
            return None
        streamer, length = _TimingStreamer(), requests[0].max_tokens
        inputs = self._tokenizer([request.text for request in requests], return_tensors="pt", padding=True)
        self._model.generate(
            **inputs,
            **{name: SAMPLING[name] for name in ("temperature", "top_k", "top_p")},
            do_sample=True,
            min_new_tokens=length,
            max_new_tokens=length,
            streamer=streamer,
        )
        steps = streamer.timing.arrivals[1:]  # `generate` passes the prompt to the streamer first.
        return [
            Timing(streamer.timing.sent_at, steps, int(row.sum()), length) for row in inputs["attention_mask"]
        ]

    def close(self) -> None:
        del self._model


class _TimingStreamer:
    """A streamer for `generate` that records the time of each decode step."""

    def __init__(self) -> None:
        self.timing = Timing()

    def put(self, tokens: torch.Tensor) -> None:
        self.timing.mark()

    def end(self) -> None:
        pass
