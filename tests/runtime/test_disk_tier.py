"""The radix cache's disk tier, on tiny models of each cache kind."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest
from transformers import LlamaForCausalLM

import forkwright as fw
from forkwright.hub.disk_cache import DiskCache
from forkwright.runtime.transfer.entries import BLOCK_TOKENS, EntryFiles
from tests.runtime.models.adapters import save_adapter
from tests.runtime.models.families import tiny_model
from tests.runtime.models.support import save_tiny
from tests.runtime.text.tiny_tokenizers import byte_level

LENGTH = 400
OPTIONS = {"device": "cpu", "threads": 1, "kv_cache_tokens": 512}

# It forks a writer for each line, since starting Python takes longer than all of a writer's life.
WRITERS = """
import itertools, os, sys
import forkwright as fw
from forkwright.grammar import Compiler
Compiler.prepare = lambda self: None
model, folder, *texts = sys.argv[1:]
fw.Runtime(model, **OPTIONS).close()
for line in sys.stdin:
    if not os.fork():
        runtime = fw.Runtime(model, cache_dir=folder, cache_dir_gb=float(line), **OPTIONS)
        print(os.getpid(), flush=True)
        for text in itertools.cycle(texts):
            with runtime.state() as s:
                s += text + fw.gen(max_tokens=1)
""".replace("OPTIONS", repr(OPTIONS))


def text_of(seed, length=LENGTH):
    return "".join(random.Random(seed).choices("0123456789", k=length))


def ask(runtime, text, **arguments):
    """What the model says, to the bit, and how many tokens of the prompt it did not have to compute."""
    with runtime.state(temperature=0, **arguments) as s:
        s += text + fw.gen("x", max_tokens=4, ignore_eos=True, top_logprobs=5)
        return s.details("x").top_logprobs, s.details("x").usage.cached_tokens


def entries(folder):
    return sorted(folder.rglob("*.entry"))


@pytest.fixture(scope="module", autouse=True)
def _no_compile_worker():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forkwright.grammar.Compiler.prepare", lambda self: None)
        yield


def save_model(folder, family):
    tokenizer = byte_level()
    tokenizer.save_pretrained(folder)
    if family == "llama":
        return save_tiny(folder, vocab_size=len(tokenizer), max_position_embeddings=1024)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    tiny_model(family, max_position_embeddings=1024, **sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"), "llama")


@pytest.fixture(scope="module", params=["llama", "qwen3_5", "gemma4_text"])
def model(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def start(tmp_path):
    return lambda model, **options: fw.Runtime(model, **OPTIONS | {"cache_dir": tmp_path / "cache"} | options)


def test_a_prompt_survives_its_eviction_and_a_restart(model, start):
    with start(model) as runtime:
        (expected, cold), _ = ask(runtime, text_of(0)), ask(runtime, text_of(1))
        answers = [ask(runtime, text_of(0))]
    with start(model) as runtime:
        answers.append(ask(runtime, text_of(0)))
        assert runtime.stats().pages_in_use == 0
    assert cold == 0
    assert all(answer == expected and cached > LENGTH - BLOCK_TOKENS for answer, cached in answers)


def test_a_restored_conversations_forks_compute_only_what_is_new(model, start, tmp_path):
    def go_on(s):
        forks = s.fork(3)
        for number, branch in enumerate(forks):
            branch += f" {number} " + fw.gen("x", max_tokens=2)
        return [branch.details("x") for branch in forks]

    with start(model) as runtime, runtime.state(seed=0, ignore_eos=True) as s:
        s += text_of(0, 200) + fw.gen(max_tokens=200)
        s.save(tmp_path / "state")
        expected = [details.logprobs for details in go_on(s)]
    with start(model) as runtime, runtime.state(saved=tmp_path / "state", seed=0, ignore_eos=True) as s:
        results = go_on(s)
    assert [details.logprobs for details in results] == expected
    assert sum(details.usage.computed_tokens for details in results) < BLOCK_TOKENS + 20


def test_a_damaged_entry_is_a_miss_and_is_written_again(model, start, tmp_path):
    with start(model) as runtime:
        expected, _ = ask(runtime, text_of(0))
    files = entries(tmp_path)
    whole = [file.read_bytes() for file in files]
    flipped = whole[-1][:-1] + bytes([whole[-1][-1] ^ 1])
    for index, damage in ((0, b""), (1, whole[1][:-1]), (2, whole[3]), (-1, flipped)):
        files[index].write_bytes(damage)
        with start(model) as runtime:
            answer, cached = ask(runtime, text_of(0))
        assert answer == expected
        assert cached <= LENGTH - BLOCK_TOKENS
        assert files[index].read_bytes() != damage


def test_entries_are_keyed_by_weights_precision_adapter_and_salt(dense, start, tmp_path):
    moved, other = (shutil.copytree(dense, tmp_path / name) for name in ("moved", "other"))
    weights = other / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    save_adapter(LlamaForCausalLM.from_pretrained(dense), tmp_path / "adapter")
    with start(dense) as runtime:
        ask(runtime, text_of(0))
    for model, options in ((other, {}), (dense, {"quantize": "int8"}), (dense, {"kv_cache_dtype": "int8"})):
        with start(model, **options) as runtime:
            assert not ask(runtime, text_of(0))[1]
    with start(moved, adapters={"tuned": tmp_path / "adapter"}) as runtime:
        hits = [
            ask(runtime, text_of(0), **each)[1] > 0
            for each in ({"adapter": "tuned"}, {"cache_salt": "a"}, {})
        ]
    assert hits == [False, False, True]


def test_the_folder_is_private_and_bounded_and_keeps_the_latest(dense, start, tmp_path):
    with start(dense) as runtime:
        ask(runtime, text_of(0))
    limit = 2.5 * sum(file.stat().st_size for file in entries(tmp_path))
    with start(dense, cache_dir_gb=limit / 1e9) as runtime:
        for seed in range(1, 6):
            ask(runtime, text_of(seed))
    assert limit / 2 < sum(file.stat().st_size for file in entries(tmp_path)) <= limit
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache").glob("kv/**/*")} == {0o600}
    assert stat.S_IMODE((tmp_path / "cache" / "kv").stat().st_mode) == 0o700
    with start(dense) as runtime:
        assert [ask(runtime, text_of(seed))[1] > 0 for seed in (5, 1)] == [True, False]


def test_requests_go_on_if_the_folder_cannot_be_written(dense, start, tmp_path, caplog):
    with start(dense) as runtime:
        shutil.rmtree(tmp_path / "cache")
        (tmp_path / "cache").write_text("In the way")
        assert ask(runtime, text_of(0))[0]
    assert caplog.text.count("KV pages cannot be kept") == 1
    with pytest.raises(fw.InputError, match="as cache_dir"):
        start(dense)


def test_writers_that_share_a_folder_and_are_killed_at_random_never_cause_a_wrong_answer(
    dense, start, tmp_path
):
    texts, rng, hits = [text_of(seed) for seed in range(6)], random.Random(0), 0
    with start(dense) as runtime:
        expected = [ask(runtime, text)[0] for text in texts]
    # Half of what the texts need, so that the writers never stop writing and evicting.
    gigabytes = sum(file.stat().st_size for file in entries(tmp_path)) / 2e9
    shutil.rmtree(tmp_path / "cache")
    command = [sys.executable, "-W", "ignore", "-c", WRITERS, dense, tmp_path / "cache", *texts]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writers:
        for turn in range(6):
            print(gigabytes, gigabytes, sep="\n", file=writers.stdin, flush=True)
            for pid in [int(writers.stdout.readline()) for _ in range(2)]:
                time.sleep(rng.uniform(0.01, 0.15))
                os.kill(pid, signal.SIGKILL)
            copy = shutil.copytree(tmp_path / "cache", tmp_path / f"copy {turn}")
            with start(dense, cache_dir=copy) as runtime:
                answers = [ask(runtime, text) for text in texts]
            assert [answer for answer, _ in answers] == expected
            hits += sum(cached >= BLOCK_TOKENS for _, cached in answers)
    assert hits


@pytest.mark.parametrize("options", [{"prefix_cache": False}, {"tensor_parallel": 2}, {"cache_dir_gb": 0}])
def test_options_that_cannot_work_are_refused(dense, start, options):
    with pytest.raises(fw.InputError, match="cache_dir"):
        start(dense, **options)


def test_a_deleted_folder_is_made_again(tmp_path):
    files = EntryFiles(DiskCache(tmp_path / "kv", 10**6))
    files.write("first", [])
    shutil.rmtree(tmp_path / "kv")
    files.write("second", [])
    assert files.read("second", [])
