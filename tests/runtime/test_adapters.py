import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import forkwright as fw
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.adapters import AdapterRegistry
from tests.runtime.models.adapters import (
    EVERYTHING,
    SOME,
    expected_batch,
    load_adapted,
    one_batch,
    save_adapter,
)
from tests.runtime.models.families import tiny_model
from tests.runtime.models.support import load
from tests.runtime.parallel.support import followers
from tests.runtime.text.tiny_tokenizers import byte_level
from tests.serving import serving

TOKENS = list(range(40, 60))
PROMPT = "The same long prompt for the base model and for each adapter:"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's oracle, by the name of its folder."""
    root, tokenizer = tmp_path_factory.mktemp("adapters"), byte_level()
    base = tiny_model("llama", vocab_size=len(tokenizer))
    for part in (base, tokenizer):
        part.save_pretrained(root / "base")
    one, two = save_adapter(base, root / "one", **EVERYTHING), save_adapter(base, root / "two", **SOME)
    return root, {"base": base, "one": one, "two": two}


@pytest.fixture
def adapted(models):
    root, _ = models
    adapters = {"one": root / "one", "two": str(root / "two"), "twin": root / "one"}
    with fw.Runtime(
        root / "base", adapters=adapters, device="cpu", threads=1, kv_cache_tokens=1024
    ) as runtime:
        yield runtime
        assert runtime.stats().pages_in_use == 0


@fw.program
def carry_on(s):
    s += PROMPT
    s += fw.gen("more", max_tokens=6, temperature=0, ignore_eos=True)
    return s.details("more")


def assert_follows(model, details):
    ids = byte_level().encode(PROMPT) + details.token_ids
    (logprobs,) = expected_batch([model], ids[:-1])[:, -len(details.token_ids) :]
    assert details.token_ids == logprobs.argmax(-1).tolist()
    assert details.logprobs == pytest.approx(logprobs.amax(-1).tolist(), abs=5e-3)


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3", "granitemoe"])
def test_two_adapters_and_the_base_model_in_one_step_match_peft(tmp_path, family):
    base, folders = tiny_model(family), [tmp_path / "one", tmp_path / "two"]
    base.save_pretrained(tmp_path)
    first = {"target_modules": r".*self_attn.*_proj"} if family == "granitemoe" else EVERYTHING
    second = SOME | {"layers_pattern": "layers"}
    one, two = save_adapter(base, folders[0], **first), save_adapter(base, folders[1], **second)
    oracle = expected_batch([two, base, one], TOKENS)
    assert min((oracle[1] - other).abs().max() for other in oracle[::2]) > 0.1
    for kernels, tolerance in (("reference", 2e-4), ("cpu", 5e-3)):
        runner = load_adapted(tmp_path, folders, kernels=kernels, threads=2)
        mixed = one_batch(runner, TOKENS, [2, 0, 1])
        assert_close(mixed, oracle, atol=tolerance, rtol=0)
    assert torch.equal(mixed, torch.cat([one_batch(runner, TOKENS, [adapter]) for adapter in (2, 0, 1)]))
    assert torch.equal(mixed[1:2], one_batch(load(tmp_path, kernels="cpu"), TOKENS, [0]))


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen3_5", "all-linear"),
        ("gemma4_text", "all-linear"),
        ("lfm2", "all-linear"),
        ("nemotron_h", r".*mixer\.(in|q|fc1_latent)_proj"),
    ],
)
def test_adapters_of_matrices_that_are_split_or_reordered(tmp_path, family, modules):
    base = tiny_model(family)
    base.save_pretrained(tmp_path)
    oracle = expected_batch([save_adapter(base, tmp_path / "one", target_modules=modules), base], TOKENS)
    assert (oracle[0] - oracle[1]).abs().max() > 0.1
    for kernels, tolerance in (("reference", 2e-4), ("cpu", 1e-2)):
        runner = load_adapted(tmp_path, [tmp_path / "one"], kernels=kernels)
        assert_close(one_batch(runner, TOKENS, [1, 0]), oracle, atol=tolerance, rtol=0)


def test_an_adapter_applies_to_quantized_weights(models):
    root, oracles = models
    runner = load_adapted(root / "base", [root / "one"], kernels="cpu", quantize="int8")
    oracle = expected_batch([oracles["one"], oracles["base"]], TOKENS)[..., :101]
    errors = (one_batch(runner, TOKENS, [1]) - oracle).abs().mean((1, 2))
    assert errors[0] < 0.1 * errors[1]


def test_programs_run_together_and_share_pages_only_by_content(models, adapted):
    _, oracles = models
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda name: adapted.run(carry_on(), adapter=name), [None, "one", "two"]))
    for result, oracle in zip(results, oracles.values(), strict=True):
        assert result.usage.cached_tokens == 0
        assert_follows(oracle, result.value)
    twin = adapted.run(carry_on(), adapter="twin")
    assert twin.usage.cached_tokens > 16
    assert twin.value.logprobs == results[1].value.logprobs


def test_a_folder_is_opened_when_it_is_first_used_and_again_when_it_changes(models, adapted, tmp_path):
    _, oracles = models
    for seed in (2, 3):
        shutil.rmtree(tmp_path)
        oracle = save_adapter(oracles["base"], tmp_path, seed, **EVERYTHING)
        result = adapted.run(carry_on(), adapter=tmp_path)
        assert result.usage.cached_tokens == 0
        assert_follows(oracle, result.value)
    assert adapted.run(carry_on(), adapter=str(tmp_path)).usage.cached_tokens > 16
    (tmp_path / "adapter_model.safetensors").write_text("damaged")
    with pytest.raises(fw.ModelError, match="cannot be read"):
        adapted.run(carry_on(), adapter=tmp_path)
    with pytest.raises(fw.InputError, match=r"'three'.*'one', 'two'.*adapters="):
        adapted.run(carry_on(), adapter="three")
    assert_follows(oracles["two"], adapted.run(carry_on(), adapter="two").value)


@pytest.mark.parametrize(
    "layout",
    [{"tensor_parallel": 2}, pytest.param({"pipeline_parallel": 2}, marks=pytest.mark.slow)],
    ids=["tensor", "pipeline"],
)
def test_named_adapters_and_a_new_folder_match_peft_across_rank_processes(models, tmp_path, layout):
    """Adapter "two" targets only the last layer, so the first pipeline stage has no part of it."""
    root, oracles = models
    adapters = {name: root / name for name in ("one", "two")}
    options = {"device": "cpu", "threads": 1, "kv_cache_tokens": 1024}
    with fw.Runtime(root / "base", adapters=adapters, **options, **layout) as runtime:
        assert len(followers()) == 1
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda name: runtime.run(carry_on(), adapter=name), [None, "one", "two"]))
        for result, oracle in zip(results, oracles.values(), strict=True):
            assert_follows(oracle, result.value)
        oracle = save_adapter(oracles["base"], tmp_path, seed=2, **EVERYTHING)
        assert_follows(oracle, runtime.run(carry_on(), adapter=tmp_path).value)
        (tmp_path / "adapter_model.safetensors").write_text("damaged")
        with pytest.raises(fw.ModelError, match="cannot be read"):
            runtime.run(carry_on(), adapter=tmp_path)
        recomputed = runtime.run(carry_on(), adapter="one", cache_salt="no hits")
        assert recomputed.value.logprobs == results[1].value.logprobs


def edited(models, folder, **fields):
    shutil.copytree(models[0] / "one", folder, dirs_exist_ok=True)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_the_config_decides_which_of_the_tensors_count(models, tmp_path):
    root, oracles = models
    narrower = {
        "target_modules": ["k_proj", "up_proj"],
        "layers_to_transform": [0],
        "exclude_modules": ["k_proj"],
    }
    runner = load_adapted(
        root / "base",
        [edited(models, tmp_path, rank_pattern={}, alpha_pattern={}, **narrower)],
        kernels="reference",
    )
    oracle = type(oracles["one"]).from_pretrained(tiny_model("llama", vocab_size=len(byte_level())), tmp_path)
    assert_close(
        one_batch(runner, TOKENS, [1]), expected_batch([oracle], TOKENS)[..., :101], atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"peft_type": "IA3"},
        {"lora_alpha": "big"},
        {"next_years_option": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_option_that_is_not_honoured_is_refused_by_name(models, tmp_path, fields):
    with pytest.raises(fw.ModelError, match=next(iter(fields))):
        AdapterRegistry(Checkpoint.open(models[0] / "base"), {"bad": edited(models, tmp_path, **fields)})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("lm_head.lora_A.weight", 0.0, "adapts lm_head"),
        ("model.layers.9.mlp.up_proj.lora_A.weight", 0.0, "adapts model.layers.9"),
        ("model.embed_tokens.lora_embedding_A", 0.0, "lora_embedding_A"),
        ("model.layers.0.mlp.down_proj.lora_A.weight", 0.0, "shape"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", torch.nan, "finite"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(models, tmp_path, name, value, cause):
    path = edited(models, tmp_path, target_modules=".*") / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{name}": torch.full((4, 36), value)}, path)
    with pytest.raises(fw.ModelError, match=cause):
        AdapterRegistry(Checkpoint.open(models[0] / "base"), {"bad": tmp_path})


def test_pickles_and_missing_folders_are_refused(models, tmp_path):
    (edited(models, tmp_path) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    for source, cause in ((tmp_path, "only safetensors"), (tmp_path / "none", "no folder")):
        with pytest.raises(fw.ModelError, match=cause):
            fw.Runtime(models[0] / "base", adapters={"bad": source})
    with pytest.raises(fw.InputError, match="adapters must map"):
        fw.Runtime(models[0] / "base", adapters=[tmp_path])


@pytest.mark.slow
def test_a_server_offers_its_adapters_as_models_and_opens_no_folder(models, adapted):
    root, _ = models
    flags = ["--adapter", f"one={root / 'one'}", "--adapter", f"two={root / 'two'}", "--threads", "1"]
    with serving(root / "base", *flags, "--served-model-name", "base") as (_, url), fw.connect(url) as client:
        cards = httpx.get(f"{url}/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [
            ("base", None),
            ("one", "base"),
            ("two", "base"),
        ]
        body = {"prompt": byte_level().encode(PROMPT), "max_tokens": 6, "temperature": 0, "logprobs": 0}
        for name in ("base", "one", "two"):
            reply = httpx.post(f"{url}/v1/completions", json=body | {"model": name}).json()
            local = adapted.run(carry_on(), adapter=None if name == "base" else name).value
            assert (reply["model"], reply["choices"][0]["logprobs"]["token_logprobs"]) == (
                name,
                local.logprobs,
            )
        assert client.run(carry_on(), adapter="two").value.logprobs == local.logprobs
        assert (
            httpx.post(f"{url}/v1/completions", json=body | {"model": str(root / "one")}).status_code == 404
        )
        with pytest.raises(fw.InputError, match="--adapter NAME=PATH"):
            client.run(carry_on(), adapter=root / "one")
