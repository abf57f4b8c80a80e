"""The CPU time that 256 sequences cost the host, on a model that costs nearly nothing.

    python benchmarks/host_time.py

It uses only the public API, so that it can measure a release too: put its checkout on PYTHONPATH.
"""

import random
import string
import tempfile
import time

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import forkwright as fw

SEQUENCES, PROMPT, TOKENS = 256, 700, 300
SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 30}},
        "required": ["name"],
        "additionalProperties": False,
    },
    "minItems": 8,
    "maxItems": 8,
}


def save_model(folder: str) -> None:
    """One narrow layer, whose tokens are bytes."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", vocab_size=257, eos_token_id=256, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


@fw.program
def write(s: fw.State, prompt: str, arguments: dict) -> None:
    s += prompt
    for index, branch in enumerate(s.fork(SEQUENCES)):
        branch += f"{index}\n" + fw.gen("text", **arguments)


def main() -> None:
    cases = {
        "text": {"max_tokens": TOKENS, "ignore_eos": True},
        "schema": {"schema": SCHEMA, "max_tokens": 2000},
    }
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        with fw.Runtime(folder, device="cpu", threads=1, step_tokens=2048) as runtime:
            for name, arguments in cases.items():
                costs = []
                for seed in range(3):
                    prompt = "".join(random.Random(seed).choices(string.ascii_letters, k=PROMPT))
                    started = time.process_time()
                    usage = runtime.run(write(prompt, arguments), seed=seed, top_p=0.9).usage
                    costs.append((time.process_time() - started) / usage.generated_tokens)
                print(f"{name}: {min(costs) * 1e6:.1f} µs of CPU time for each token")


if __name__ == "__main__":
    main()
