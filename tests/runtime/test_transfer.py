import asyncio
import random
import shutil
from contextlib import ExitStack, closing

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaForCausalLM

import forkwright as fw
from forkwright.protocol.step import PAGE_TOKENS, LogitsRequest
from forkwright.radix import Namespace
from forkwright.runtime.context import EngineContext
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import RuntimeOptions
from forkwright.runtime.transfer.pages import KvTransfer
from tests.runtime.models.adapters import save_adapter
from tests.runtime.models.families import tiny_model
from tests.runtime.models.support import save_tiny
from tests.runtime.text.tiny_tokenizers import byte_level

PUBLIC = Namespace()


def tokens_of(length, seed=0):
    return random.Random(seed).choices(range(101), k=length)


class TopTokensJob:
    """A job that asks what follows its tokens."""

    def __init__(self, tokens, namespace):
        self.sequence = Sequence(tokens, len(tokens) - 1, namespace)
        self.finished = False

    def wanted(self, start, stop):
        return list(range(max(start, self.sequence.wanted_from), stop))

    def logits_request(self, position):
        return LogitsRequest(top=20)

    def commit(self, outputs):
        for output in outputs.values():
            self.top, self.finished = list(output.top), True


class Side:
    def __init__(self, context):
        self.engine, self.transfer = context.engine, KvTransfer(context)

    def top_tokens(self, tokens, namespace=PUBLIC):
        """The likeliest next tokens, and how many positions had to be computed for them."""

        async def run():
            self.engine.run_briefly([job], 100)

        job = TopTokensJob(tokens, namespace)
        asyncio.run(run())
        return job.top, job.sequence.computed_tokens

    def pages_of(self, tokens, namespace=PUBLIC, first_page=0):
        self.top_tokens([*tokens, 0], namespace)
        return self.transfer.export(namespace, tokens, first_page)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("transfer"), byte_level()
    tokenizer.save_pretrained(folder)
    return save_tiny(folder, vocab_size=len(tokenizer))


@pytest.fixture
def side(model, monkeypatch):
    monkeypatch.setattr("forkwright.grammar.Compiler.prepare", lambda self: None)  # It starts a process.
    with ExitStack() as contexts:

        def load(folder=model, kv_cache_tokens=1024, **options):
            options = RuntimeOptions(device="cpu", threads=1, kv_cache_tokens=kv_cache_tokens, **options)
            return Side(contexts.enter_context(closing(EngineContext(Checkpoint.open(folder), options))))

        yield load


@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "int8"}, {"kernels": "reference"}], ids=str)
def test_imported_pages_give_the_same_logits_for_one_computed_position(side, options):
    sender, receiver = side(**options), side(**options)
    for length in (1, 15, 16, 17, 300):
        tokens = tokens_of(length + 1, seed=length)
        prefix = sender.pages_of(tokens[:-1])
        prefix.contents.full.flags.writeable = False  # As in Ray's object store.
        assert receiver.transfer.admit(PUBLIC, prefix)
        assert receiver.top_tokens(tokens) == (sender.top_tokens(tokens)[0], 1)
    assert receiver.engine.stats().pages_in_use == 0


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_text", "olmo3"])
def test_a_hybrids_checkpoint_is_sent_with_its_pages(side, tmp_path, family):
    tokenizer = byte_level()
    tokenizer.save_pretrained(tmp_path)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    window = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
    tiny_model(family, **sizes, **(window if family == "olmo3" else {})).save_pretrained(tmp_path)
    sender, receiver = side(tmp_path), side(tmp_path, kv_cache_tokens=320, host_cache_tokens=4096)
    texts = [tokens_of(length + 1, seed=length) for length in (1, 15, 16, 17, 200, 192)]
    texts += [texts[-1][:length] + tokens_of(30) for length in (193, 100)]  # The receiver has their start.
    for tokens in texts:
        first_page = receiver.transfer.held(PUBLIC, tokens[:-1]) // PAGE_TOKENS
        assert receiver.transfer.admit(PUBLIC, sender.pages_of(tokens[:-1], first_page=first_page))
        (top, computed), (expected, _) = receiver.top_tokens(tokens), sender.top_tokens(tokens)
        assert computed == 1
        assert_close(torch.tensor(top), torch.tensor(expected), rtol=0, atol=1e-4 * (family == "olmo3"))
    offloaded = texts[4][:-1]
    assert receiver.transfer.export(PUBLIC, offloaded).tokens == offloaded
    assert receiver.engine.stats().pages_in_use == 0


def test_only_the_pages_that_the_receiver_lacks_are_sent(side):
    sender, receiver, tokens = side(), side(), tokens_of(100)
    receiver.top_tokens([*tokens[:40], 0])
    first_page = receiver.transfer.held(PUBLIC, tokens) // PAGE_TOKENS
    prefix = sender.pages_of(tokens, first_page=first_page)
    assert len(prefix.contents.full) == 5
    assert receiver.transfer.admit(PUBLIC, prefix)
    assert receiver.top_tokens([*tokens, 1]) == (sender.top_tokens([*tokens, 1])[0], 1)


def test_pages_that_follow_on_from_evicted_ones_are_dropped(side):
    sender, receiver, tokens = side(), side(), tokens_of(100)
    receiver.transfer.admit(PUBLIC, sender.pages_of(tokens, first_page=2))
    assert receiver.engine.stats().pages_cached == 0


def test_a_prefix_that_does_not_fit_holds_nothing(side):
    sender, receiver = side(), side(kv_cache_tokens=64)
    assert not receiver.transfer.admit(PUBLIC, sender.pages_of(tokens_of(100)))
    assert receiver.engine.stats().pages_in_use == 0


def test_pages_that_make_room_go_to_host_memory_unharmed_and_are_exported_from_there(side):
    sender, receiver = side(), side(kv_cache_tokens=128, host_cache_tokens=512)
    first, second = tokens_of(96, seed=1), tokens_of(96, seed=2)
    for tokens in (first, second):
        assert receiver.transfer.admit(PUBLIC, sender.pages_of(tokens))
    assert (
        receiver.transfer.export(PUBLIC, first).contents.full == sender.pages_of(first).contents.full
    ).all()
    for tokens in (first, second):
        assert receiver.top_tokens([*tokens, 1]) == (sender.top_tokens([*tokens, 1])[0], 1)


def test_pages_from_another_namespace_are_refused_and_stay_in_their_own(side):
    sender, receiver, tokens, salted = side(), side(), tokens_of(40), Namespace(salt="a")
    prefix = sender.pages_of(tokens, salted)
    for other in (PUBLIC, Namespace(salt="b"), Namespace(adapter="a"), Namespace("a", "a")):
        with pytest.raises(fw.InputError, match="another cache namespace"):
            receiver.transfer.admit(other, prefix)
    assert receiver.transfer.admit(salted, prefix)
    assert [receiver.transfer.held(namespace, tokens) for namespace in (salted, PUBLIC)] == [40, 0]


def test_a_model_is_known_by_its_weights_and_kernels_and_not_by_its_name(side, model, tmp_path):
    prefix = side().pages_of(tokens_of(40))
    copy = shutil.copytree(model, tmp_path / "copy")
    assert side(copy).transfer.admit(PUBLIC, prefix)

    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    for other in (side(copy), side(kernels="reference")):
        with pytest.raises(fw.InputError, match="another model"):
            other.transfer.admit(PUBLIC, prefix)
        assert other.engine.stats().pages_cached == 0


def test_pages_of_the_same_size_in_another_precision_are_refused(side):
    sender, receiver = (side(kernels="reference", dtype=dtype) for dtype in ("bfloat16", "float16"))
    with pytest.raises(fw.InputError, match="precision"):
        receiver.transfer.admit(PUBLIC, sender.pages_of(tokens_of(40)))


def test_engines_must_mean_the_same_adapter_by_a_name(side, model, tmp_path):
    base = LlamaForCausalLM.from_pretrained(model)
    for seed in (1, 2):
        save_adapter(base, tmp_path / str(seed), seed, target_modules=["k_proj"])
    sender, receiver = (side(adapters={"tuned": tmp_path / seed}) for seed in "12")
    with pytest.raises(fw.InputError, match="other adapters"):
        receiver.transfer.admit(PUBLIC, sender.pages_of(tokens_of(40)))


def test_a_prefix_with_pages_missing_is_refused(side):
    receiver = side()
    prefix = receiver.pages_of(tokens_of(40))
    with pytest.raises(fw.InputError, match="should have 3 pages"):
        receiver.transfer.admit(
            PUBLIC, prefix._replace(contents=prefix.contents._replace(full=prefix.contents.full[:2]))
        )
