"""Checkpoints and options on the general path, and a runtime on top of it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import forkwright as fw
from forkwright.protocol.errors import InputError, ModelError
from tests.runtime.models.general.support import largest_error, random_model, tiny_fields
from tests.runtime.models.support import edit_config, load, logprobs


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_fields("gpt2"))


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    return tmp_path


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path)


def test_old_names_and_stored_masks_load(model, folder):
    edit_tensors(
        folder,
        lambda tensors: (
            {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
            | {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
        ),
    )
    assert largest_error(load(folder), model) < 2e-4


@pytest.mark.parametrize(
    ("fields", "cause"), [({"n_layer": 5}, "no tensor 'transformer.h.4"), ({"n_inner": 8}, "has shape")]
)
def test_weights_that_disagree_with_the_config_are_refused(folder, fields, cause):
    edit_config(folder, **fields)
    with pytest.raises(ModelError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("attn.q_norm.weight", torch.ones(32), "tensors that its config does not.*q_norm"),
        ("attn.c_proj.weight_scale", torch.ones(1), "tensors that its config does not.*weight_scale"),
        ("attn.c_proj.weight", torch.ones(32, 32, dtype=torch.int8), "int8"),
    ],
)
def test_a_tensor_is_never_ignored_or_misread(folder, name, tensor, cause):
    edit_tensors(folder, lambda tensors: tensors | {f"transformer.h.0.{name}": tensor})
    with pytest.raises(ModelError, match=cause):
        load(folder)


def test_a_quantized_checkpoint_is_read_as_the_tuned_decoder_reads_it(tmp_path, caplog):
    sample = Path(__file__).parent.parent / "quantized" / "awq"
    copy = shutil.copytree(sample, tmp_path / "model")
    config = json.loads((copy / "config.json").read_text())
    # Up to the model's own context, dynamic RoPE is plain RoPE.
    edit_config(copy, rope_parameters=config["rope_parameters"] | {"rope_type": "dynamic", "factor": 2.0})
    tokens = list(range(40))
    expected = logprobs(load(sample, kernels="reference"), tokens)
    assert logprobs(load(copy), tokens) == pytest.approx(expected, abs=1e-4)
    assert "Quantized weights are expanded" in caplog.text


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"kv_cache_dtype": "int8"}, {"kernels": "cpu"}])
def test_an_option_of_the_kernels_is_refused_before_the_weights_are_read(folder, options):
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=f"{next(iter(options))}=.* transformers' code"):
        load(folder, **options)


def test_weights_that_cannot_fit_are_refused_before_they_are_read(tmp_path):
    fields = tiny_fields("olmoe", num_experts=10**5, intermediate_size=10**5, num_hidden_layers=1)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ModelError, match=r"bytes of host memory.*bfloat16"):
        load(tmp_path)


def test_bfloat16_halves_the_pages(model, folder):
    runner = load(folder, dtype="bfloat16")
    assert runner.cache_layout.page_bytes.full == 16 * 4 * 2 * 32 * 2
    assert largest_error(runner, model) < 0.1


def test_llama_4_loads_with_its_experts_stored_one_by_one(tmp_path):
    def separate(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            prefix, _, kind = name.rpartition(".")
            kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for expert, matrix in enumerate(tensors.pop(name)):
                for each, part in zip(kinds, matrix.T.chunk(len(kinds)), strict=True):
                    tensors[f"{prefix}.{expert}.{each}.weight"] = part.contiguous()
        return tensors

    model = random_model(tiny_fields("llama4_text"))
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, separate)
    assert largest_error(load(tmp_path), model) < 2e-4


@pytest.fixture(scope="module")
def windowed(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("windowed")
    model = random_model(tiny_fields("olmo3", vocab_size=len(tokenizer)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize("options", [{"tensor_parallel": 2}, {"adapters": {"any": "."}}])
def test_adapters_and_ranks_are_refused(windowed, options):
    with pytest.raises(ModelError, match="without adapters, draft heads or several ranks"):
        fw.Runtime(windowed[0], **options)


def test_a_runtime_forks_constrains_drafts_and_caches(windowed, prose, caplog):
    @fw.program
    def branches(s):
        s += prose(280)
        forks = s.fork(2)
        forks[0] += fw.gen("x", max_tokens=4, ignore_eos=True, prompt_logprobs=0)
        forks[1] += "\nJSON:\n" + fw.gen("x", schema=bool)
        return forks[0].details("x"), forks[1]["x"]

    folder, model = windowed
    with fw.Runtime(folder, kv_cache_tokens=1024, step_tokens=300, draft=folder) as runtime:
        details, value = runtime.run(branches(), seed=0).value
        assert runtime.run(branches(), seed=0).usage.cached_tokens > 250
        assert runtime.stats().pages_in_use == 0
    ids = details.prompt_token_ids + details.token_ids
    with torch.inference_mode():
        expected = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert details.prompt_logprobs[1:] + details.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert isinstance(value, bool)
    assert "olmo3 is not a tuned family. This is slower" in caplog.text
    assert "not batch-invariant" in caplog.text
