import json

from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEY = "sesame"
THOUGHT, NO_THOUGHT = "<think>\nHm, so.\n</think>\n", "<think>\n\n</think>\n"
HELLO = [{"role": "user", "content": "Say hello."}]
ENDLESS = {"prompt": "Count:", "max_tokens": 900, "ignore_eos": True}
# SmolLM2's tokens. With `logit_bias` they make the model misbehave.
END, QUOTE, COMMA, ZERO, NINE, LETTER_A, BLANKS = 2, 18, 28, 32, 41, 81, (197, 198, 216)


def favour(*tokens):
    return {str(token): 100 for token in tokens}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    """A call as the `thinker` writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chunks(response):
    events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    return (json.loads(event) for event in events if event != "[DONE]")


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [
        sample for family in families for sample in family.samples if sample.name == f"forkwright_{name}"
    ]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
