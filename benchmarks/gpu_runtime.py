"""`gpu_check`'s timings of whole programs, beside transformers' `generate`."""

import gc
import string
import tempfile
import time
from contextlib import closing
from itertools import islice, product

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import forkwright as fw
from benchmarks.gpu_model import RandomWeights, Setup, load
from forkwright.programs.client import Client
from forkwright.radix import pages_for
from forkwright.runtime.backend import LocalBackend
from forkwright.runtime.context import EngineContext
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import RuntimeOptions

SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 1}


def time_runtime(setup: Setup, peak: float) -> None:
    ours, streamed_bytes = _our_rates(setup)
    gc.collect()
    torch.cuda.empty_cache()
    theirs = _transformers_rates(setup)
    print(f"\n{setup.config['model_type']}: tokens a second, for {setup.new_tokens} after {setup.prompt}")
    print(f"{'sequences':>9}{'text':>10}{'schema':>10}{'transformers':>14}")
    for count, (text, schema), baseline in zip(setup.batches, ours, theirs, strict=True):
        print(f"{count:9}{text:10.0f}{schema:10.0f}{baseline:14.0f}")
    if "num_experts" not in setup.config:
        print(f"One sequence reads the weights at {ours[0][0] * streamed_bytes / peak:.0%} of the bandwidth")


@fw.program
def _write(s: fw.State, prompt: str, arguments: dict) -> None:
    s += prompt + fw.gen("text", **arguments)


def _our_rates(setup: Setup) -> tuple[list[list[float]], int]:
    weights, pages = (
        RandomWeights(setup),
        max(setup.batches) * pages_for(2 * setup.prompt + setup.new_tokens) + 8,
    )
    kinds = [{"ignore_eos": True}, {"schema": SCHEMA, "on_budget": "close"}]
    with tempfile.TemporaryDirectory() as folder:
        words = _save_config_and_tokenizer(setup, folder)
        options = RuntimeOptions(device=str(setup.device), kernels="triton", step_tokens=setup.step_tokens)
        context = EngineContext(
            Checkpoint.open(folder), options, lambda *_: load(setup, weights, "graphs", pages)
        )
        with closing(Client(LocalBackend(context))) as client:
            for kind in kinds * (
                setup.repeats > 1
            ):  # For cuBLAS to choose its kernels, and the schema to compile.
                _rate(client, setup, words, 1, kind)
            return [
                [_rate(client, setup, words, count, kind) for kind in kinds] for count in setup.batches
            ], weights.streamed_bytes


def _rate(client: Client, setup: Setup, words: list[str], count: int, arguments: dict) -> float:
    prompts = [
        "".join(words[at] for at in row) + "\n"
        for row in torch.randint(len(words), (count, setup.prompt - 1)).tolist()
    ]
    calls, started = [_write(prompt, arguments) for prompt in prompts], time.perf_counter()
    results = list(client.map(calls, concurrency=count, max_tokens=setup.new_tokens, top_p=0.9, seed=0))
    for result in results:
        if result.error:
            raise result.error
    return sum(result.usage.generated_tokens for result in results) / (time.perf_counter() - started)


def _save_config_and_tokenizer(setup: Setup, folder: str) -> list[str]:
    """A vocabulary of the real size, so that masks cost what they would. Returns its words."""
    size, alphabet = setup.architecture.vocabulary_size, sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = (
        "Ġ" + "".join(letters)
        for length in range(1, 5)
        for letters in product(string.ascii_lowercase, repeat=length)
    )
    words = list(islice(spellings, size - len(alphabet) - 1))
    tokens = {piece: token for token, piece in enumerate(alphabet + words)}
    tokenizer = Tokenizer(models.BPE(tokens, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    AutoConfig.for_model(**setup.config, bos_token_id=None, eos_token_id=size - 1).save_pretrained(folder)
    return [word.replace("Ġ", " ") for word in words]


def _transformers_rates(setup: Setup) -> list[float]:
    with setup.device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**setup.config), dtype=setup.dtype
        ).eval()

    def rate(count: int, tokens: int) -> float:
        prompts, started = torch.randint(256, (count, setup.prompt), device=setup.device), time.perf_counter()
        sampling = {
            "do_sample": True,
            "top_p": 0.9,
            "top_k": 0,
            "min_new_tokens": tokens,
            "max_new_tokens": tokens,
        }
        model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **sampling)
        torch.cuda.synchronize()
        return count * tokens / (time.perf_counter() - started)

    rate(1, 2)
    return [rate(count, setup.new_tokens) for count in setup.batches]
