"""The requests that both phases of the soak send."""

import random
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = ["river", "stone", "market", "winter", "letter", "garden", "engine", "candle", "harbour", "violin"]
TOOL = {"type": "function", "function": {"name": "tally", "parameters": {"type": "object"}}}
MALFORMED = [
    b"",
    b'{"messages": [',
    b"[" * 500,
    b'{"messages": "hello"}',
    b'{"messages": [{"role": "user", "content": "\xff"}]}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "n": 100000}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {"99999999": 1}}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "stream": true, "guided_regex": "(a"}',
]


def random_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 5)))
    body = {"max_tokens": rng.randint(1, 8), "stream": rng.random() < 0.5, "seed": rng.getrandbits(32)}
    chat = body | {"messages": [{"role": "user", "content": text}]}
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 30)}}
    return rng.choice(
        [
            (COMPLETIONS, body | {"prompt": text, "stop": ["."]}),
            (COMPLETIONS, body | {"prompt": [text, text[::-1]], "echo": True, "logprobs": 2}),
            (COMPLETIONS, body | {"prompt": text, "max_tokens": rng.randint(16, 40), "ignore_eos": True}),
            (CHAT, chat),
            (CHAT, chat | {"n": 3, "priority": rng.randint(-1, 1)}),
            (CHAT, chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
            (CHAT, chat | {"structured_outputs": {"choice": rng.sample(WORDS, 3)}, "logprobs": True}),
            (CHAT, chat | {"tools": [TOOL], "tool_choice": "required"}),
        ]
    )


async def read_metrics(client: httpx.AsyncClient) -> dict[str, float]:
    totals: dict[str, float] = {}
    for family in text_string_to_metric_families((await client.get("/metrics")).text):
        for sample in family.samples:
            is_5xx = sample.labels.get("status", "").startswith("5") and sample.name.endswith("_total")
            name = "5xx" if is_5xx else sample.name.removeprefix("forkwright_")
            totals[name] = totals.get(name, 0) + sample.value
    return totals
