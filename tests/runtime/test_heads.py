"""Draft heads in their published formats, with random weights, against transformers' own layers."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

import forkwright as fw
from forkwright.protocol.step import Chunk, StepPlan
from forkwright.runtime.models import Checkpoint, load_runner
from forkwright.runtime.models.architecture import FINAL
from forkwright.runtime.models.heads import head_config
from forkwright.runtime.models.heads.runner import HeadInput, HeadRunner
from forkwright.runtime.options import RunnerOptions
from scripts import train_head
from tests.runtime.models.families import tiny_model
from tests.runtime.models.support import TINY, save_tiny

SIZE, VOCABULARY = 64, TINY["vocab_size"]
SHAPE = {"hidden_size": SIZE, "num_attention_heads": 4, "num_hidden_layers": 6}
TOKENS = [5, 17, 3, 99, 41, 8]
KERNELS = ["cpu", "reference"]


@pytest.fixture(autouse=True)
def _without_gradients(request):
    torch.manual_seed(0)
    with torch.set_grad_enabled("trained" in request.node.name):
        yield


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("target"), **SHAPE)


def randomized(module):
    for name, parameter in module.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.1)
    return module


def head_runner(name, target, kernels):
    options = RunnerOptions(device="cpu", kernels=kernels, threads=1)
    return closing(HeadRunner(str(name), head_config(str(name)), Checkpoint.open(target), options, slots=2))


def assert_predicts(output, logits, kernels, tokens=None):
    """The CPU kernels round a head to eight bits."""
    expected = dict(
        zip(
            range(len(logits)) if tokens is None else tokens.tolist(),
            logits.log_softmax(-1).tolist(),
            strict=True,
        )
    )
    tolerance = 0.12 * float(logits.std()) if kernels == "cpu" else 1e-3
    assert output.logprobs == pytest.approx([expected[token] for token in output.tokens], abs=tolerance)
    assert output.logprobs[0] == pytest.approx(max(expected.values()), abs=tolerance)


def two_tokens(runner, features):
    """The outputs after all but the last of `TOKENS`, and then after that one with the head's own state."""
    (first,) = runner.run(0, [HeadInput(1, 0, TOKENS[:-1], features.numpy())])
    return first, *runner.run(0, [HeadInput(1, len(features), TOKENS[-1:], first.state[None], is_own=True)])


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_model_exports_the_inputs_of_its_layers_and_of_its_lm_head(target, kernels):
    oracle = llama.LlamaModel.from_pretrained(target)(torch.tensor([TOKENS]), output_hidden_states=True)
    options = RunnerOptions(device="cpu", kernels=kernels, kv_cache_tokens=64, threads=1)
    with closing(load_runner(Checkpoint.open(target).exporting((3, 0, FINAL)), options)) as runner:
        runner.forward(StepPlan([Chunk([1, 2], 0, [2]), Chunk(TOKENS, 0, [1])], [], []))
        found = torch.from_numpy(runner.exported(range(2, 8)))
    expected = torch.cat([oracle.hidden_states[3], oracle.hidden_states[0], oracle.last_hidden_state], -1)
    torch.testing.assert_close(found, expected[0], atol=0.03, rtol=0.01)


@pytest.mark.parametrize(
    ("kernels", "flag"),
    [("cpu", None), ("reference", None), ("reference", "fc_norm"), ("cpu", "norm_before_fc")],
)
def test_eagle_3(target, tmp_path, kernels, flag):
    config = LlamaConfig(**TINY | SHAPE | {"num_hidden_layers": 1}, attn_implementation="sdpa")
    layer = llama.LlamaDecoderLayer(config, 0)
    layer.hidden_norm = llama.LlamaRMSNorm(SIZE)
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(
            layer.self_attn,
            name,
            nn.Linear(2 * SIZE, getattr(layer.self_attn, name).out_features, bias=False),
        )
    parts = {
        "fc": nn.Linear(3 * SIZE, SIZE, False),
        "norm": llama.LlamaRMSNorm(SIZE),
        "lm_head": nn.Linear(SIZE, 20, False),
    }
    if flag == "norm_before_fc":
        parts["input_norm"] = llama.LlamaRMSNorm(3 * SIZE)
    elif flag == "fc_norm":
        parts["fc_norm"] = nn.ModuleList(llama.LlamaRMSNorm(SIZE) for _ in range(3))
    is_nested = flag is not None
    head = randomized(
        nn.ModuleDict(parts | ({"layers": nn.ModuleList([layer])} if is_nested else {"midlayer": layer}))
    )
    tensors, fields = head.state_dict() | {"d2t": torch.arange(20) * 3}, config.to_diff_dict()
    if is_nested:
        fields = {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": fields,
            "norm_before_residual": True,
            "norm_output": True,
            flag: True,
        }
        save_file(tensors, tmp_path / "model.safetensors")
    else:
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(fields | {"draft_vocab_size": 20}))
    embeddings = load_file(target / "model.safetensors")["model.embed_tokens.weight"]

    def run(hidden):
        both = torch.cat(
            [layer.input_layernorm(embeddings[TOKENS[: len(hidden)]]), layer.hidden_norm(hidden)], -1
        )[None]
        angles = llama.LlamaRotaryEmbedding(config)(both, torch.arange(len(hidden))[None])
        hidden = (layer.hidden_norm(hidden) if is_nested else hidden) + layer.self_attn(both, angles, None)[
            0
        ][0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    features = torch.randn(len(TOKENS) - 1, 3 * SIZE)
    normed = head.input_norm(features) if flag == "norm_before_fc" else features
    if flag == "fc_norm":
        normed = torch.cat(
            [norm(part) for norm, part in zip(head.fc_norm, features.chunk(3, 1), strict=True)], 1
        )
    own = run(head.fc(normed))[-1:]
    states = run(torch.cat([head.fc(normed), head.norm(own) if is_nested else own]))
    with head_runner(tmp_path, target, kernels) as runner:
        assert runner.target_layers == (2, 3, 3)
        for output, state in zip(two_tokens(runner, features), states[-2:], strict=True):
            assert_predicts(output, head.lm_head(head.norm(state)), kernels, torch.arange(20) * 4)


@pytest.mark.parametrize(("family", "kernels"), [("qwen3_5_text", "cpu"), ("qwen3_5_moe_text", "reference")])
def test_the_head_that_qwen_3_5_ships(tmp_path, family, kernels):
    model = tiny_model(
        family,
        hidden_size=SIZE,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
    )
    model.save_pretrained(tmp_path)
    body = model.model
    layer = type(body.layers[-1])(model.config, model.config.layer_types.index("full_attention"))
    norms = {name: type(body.norm)(SIZE) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    head = randomized(
        nn.ModuleDict({"fc": nn.Linear(2 * SIZE, SIZE, False), "layers": nn.ModuleList([layer]), **norms})
    )
    shipped = {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    save_file(load_file(tmp_path / "model.safetensors") | shipped, tmp_path / "model.safetensors")

    def run(states):
        embedded = head.pre_fc_norm_embedding(body.embed_tokens(torch.tensor(TOKENS[: len(states)])))
        hidden = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], -1))[None]
        angles = body.rotary_emb(hidden, torch.arange(len(states)).expand(3, 1, -1))
        mask = torch.full((len(states),) * 2, -torch.inf).triu(1)[None, None]
        return head.norm(layer(hidden, position_embeddings=angles, attention_mask=mask))[0]

    features = torch.randn(len(TOKENS) - 1, SIZE)
    states = run(torch.cat([features, run(features)[-1:]]))
    with head_runner("mtp", tmp_path, kernels) as runner:
        for output, state in zip(two_tokens(runner, features), states[-2:], strict=True):
            assert_predicts(output, model.lm_head(state), kernels)


def save_medusa(folder, size=SIZE, vocabulary=VOCABULARY):
    tensors = {}
    for number in range(3):
        shapes = {"0.linear.weight": (size, size), "0.linear.bias": (size,), "1.weight": (vocabulary, size)}
        tensors |= {f"{number}.{name}": torch.randn(shape) / 8 for name, shape in shapes.items()}
    torch.save(tensors, folder / "medusa_lm_head.pt")
    (folder / "config.json").write_text('{"medusa_num_heads": 2, "medusa_num_layers": 1}')
    return tensors


@pytest.mark.parametrize("kernels", KERNELS)
def test_medusa(target, tmp_path, kernels):
    tensors, state = save_medusa(tmp_path), torch.randn(SIZE)
    with head_runner(tmp_path, target, kernels) as runner:
        for number in range(3):
            inner = tensors[f"{number}.0.linear.weight"] @ state + tensors[f"{number}.0.linear.bias"]
            (output,) = runner.run(number, [HeadInput(0, 7, [50], state[None].numpy())])
            assert_predicts(
                output, tensors[f"{number}.1.weight"] @ (state + nn.functional.silu(inner)), kernels
            )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: save_medusa(folder, size=32), "has shape"),
        (lambda folder: save_medusa(folder, vocabulary=7), "LM head"),
        (lambda folder: (folder / "medusa_lm_head.pt").write_bytes(b"PK"), "damaged"),
        (
            lambda folder: torch.save({"x": np.random.default_rng()}, folder / "medusa_lm_head.pt"),
            "more than tensors",
        ),
        (lambda folder: (folder / "medusa_lm_head.pt").unlink(), "none of the files"),
        (
            lambda folder: (folder / "config.json").write_text('{"format": "forkwright.head", "version": 2}'),
            "version 2",
        ),
        (lambda folder: (folder / "config.json").write_text('{"draft_vocab_size": 9}'), "width 4096"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(target, tmp_path, spoil, cause):
    save_medusa(tmp_path)
    spoil(tmp_path)
    with pytest.raises(fw.ModelError, match=f"draft head.*{cause}"):
        head_runner(tmp_path, target, "reference")


@fw.program
def several(s):
    s += fw.user("Tell me about tea.")
    forks = s.fork(3)
    calls = [
        {"temperature": 0},
        {"temperature": 0.7},
        {"schema": {"type": "array", "items": {"type": "integer"}}, "on_budget": "close"},
    ]
    for branch, call in zip(forks, calls, strict=True):
        branch += fw.assistant(fw.gen("x", max_tokens=40, **call))
    return [(one.token_ids, one.logprobs) for one in (branch.details("x") for branch in forks)]


def test_a_trained_head_has_its_drafts_accepted_and_changes_no_output(
    model_name, runtime, tmp_path, monkeypatch
):
    """It learns one reply by heart, which is all that there is time for."""
    for name, value in {
        "WINDOW": 32,
        "SEQUENCES_PER_UPDATE": 2,
        "REPLY_TOKENS": 32,
        "TEMPERATURE": 0,
    }.items():
        monkeypatch.setattr(train_head, name, value)
    (tmp_path / "prompts.txt").write_text("Tell me about tea.\n")
    flags = ["--tokens", "64", "--epochs", "30", "--vocabulary", "64", "--prompts", f"{tmp_path}/prompts.txt"]
    train_head.main([model_name, str(tmp_path), *flags])

    def steps_of(runtime):
        before = runtime.stats().steps
        with runtime.state(temperature=0) as s:
            s += fw.user("Tell me about tea.") + fw.assistant(fw.gen("x", max_tokens=30))
        return runtime.stats().steps - before

    with fw.Runtime(model_name, device="cpu", draft=tmp_path, kv_cache_tokens=1024) as drafted:
        assert steps_of(drafted) < 0.6 * steps_of(runtime)
        assert drafted.run(several(), seed=1).value == runtime.run(several(), seed=1).value


def test_a_head_of_version_1_still_predicts_what_it_did(tmp_path):
    """The expected values are those of the torch module that wrote it."""
    weights = load_file(save_tiny(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"] = torch.arange(101 * 36.0).sin().view(101, 36)
    save_file(weights, tmp_path / "model.safetensors")
    states = torch.arange(6 * 36.0).cos().view(6, 36).numpy()
    with head_runner(Path(__file__).parent / "head_version_1", tmp_path, "reference") as runner:
        (output,) = runner.run(0, [HeadInput(0, 0, TOKENS, states)])
    assert output.tokens[:3].tolist() == [45, 73, 66]
    assert output.logprobs[:3] == pytest.approx([-0.5692, -1.0378, -4.144], abs=1e-3)
