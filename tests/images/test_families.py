"""Each family that reads images, as a tiny random model, against transformers' processor and model."""

import copy
import sys
import threading
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import transformers
from torch.testing import assert_close

import forkwright as fw
from forkwright.runtime.images.vision import Vision
from tests.pictures import file_of, noise
from tests.runtime.models.families import FAMILIES, MULTIMODAL, QWEN_VISION, VISION, tiny_model
from tests.runtime.text.tiny_tokenizers import byte_level

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
NAMES = {
    **{f"{kind}_token": f"<{kind}>" for kind in ("audio", "boa", "eoa")},
    "image_token": "[IMG]",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
}
QWEN_PROCESSING = {"patch_size": 2, "merge_size": 2, "size": {"shortest_edge": 16, "longest_edge": 600}}
PICTURES = noise(1), noise(2, (20, 36))


def specification(family, ids):
    """Its config, its text model's changes, its processor's classes and options, and its placeholder."""
    marks = {
        "image_token_id": ids["[IMG]"],
        "vision_start_token_id": ids["<boi>"],
        "vision_end_token_id": ids["<eoi>"],
    }
    gemma = {"image_token_id": ids["[IMG]"], "boi_token_id": ids["<boi>"], "eoi_token_id": ids["<eoi>"]}
    qwen = "Qwen2VL", QWEN_PROCESSING, "Qwen3VL", {}, "<boi>[IMG]<eoi>"
    deep = QWEN_VISION | {"depth": 2, "deepstack_visual_indexes": [0, 1]}
    small = {
        key: value for key, value in FAMILIES["gemma4_text"].items() if key != "vocab_size_per_layer_input"
    }
    gemma_4 = (
        gemma
        | {
            "vision_config": MULTIMODAL["gemma4"]["vision_config"]
            | {"position_embedding_size": 64, "patch_size": 2}
        },
        "Gemma4",
        {"patch_size": 2, "max_soft_tokens": 70},
        "Gemma4",
        {},
        "[IMG]",
    )
    return {
        "qwen3_vl": ({}, marks | {"vision_config": deep}, *qwen),
        "qwen3_5": ({}, marks | MULTIMODAL["qwen3_5"], *qwen),
        "gemma3": (
            {},
            gemma
            | {"vision_config": VISION | {"image_size": 48, "patch_size": 4}, "mm_tokens_per_image": 36},
            "Gemma3",
            {"size": {"height": 48, "width": 48}},
            "Gemma3",
            {"image_seq_length": 36},
            "<boi>",
        ),
        "gemma4": ({"use_bidirectional_attention": "vision"}, *gemma_4),
        "gemma4 with per-layer embeddings": (small | {"vocab_size_per_layer_input": len(ids)}, *gemma_4),
        "mistral3": (
            {},
            {
                "vision_config": VISION | {"image_size": 64, "patch_size": 4},
                "image_token_index": ids["[IMG]"],
            },
            "Pixtral",
            {"patch_size": 4, "size": {"longest_edge": 40}},
            "Pixtral",
            {"patch_size": 4, "spatial_merge_size": 2},
            "[IMG]",
        ),
    }[family]


class Tiny:
    def __init__(self, name, folder):
        self.folder, family = folder, name.split()[0]
        tokenizer = copy.deepcopy(byte_level())
        tokenizer.add_tokens([*NAMES.values(), "[IMG_BREAK]", "[IMG_END]", "<|video|>"], special_tokens=True)
        tokenizer._set_model_specific_special_tokens(NAMES)
        text, top, images, processing, kind, options, placeholder = specification(name, tokenizer.get_vocab())
        tokenizer.chat_template = TEMPLATE.replace("IMAGE", placeholder)
        with patch.dict(MULTIMODAL, {family: top}):
            self.model = tiny_model(family, vocab_size=len(tokenizer), max_position_embeddings=1024, **text)
        image_processor = getattr(transformers, f"{images}ImageProcessorPil")(**processing)
        for part in (self.model, tokenizer, image_processor):
            part.save_pretrained(folder)
        self.processor = processor_of(processor_class(kind), image_processor, tokenizer, options)

    @torch.inference_mode()
    def logprobs(self, pictures, question, answer):
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        messages = [{"role": "user", "content": [{"type": "text", "text": "See: "}, *content]}]
        text = self.processor.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        inputs = dict(
            self.processor(images=[list(pictures)], text=[text], padding=False, return_tensors="pt")
        )
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            tail = answer if name == "input_ids" else [name == "attention_mask"] * len(answer)
            inputs[name] = torch.cat([inputs[name], torch.tensor([tail], dtype=torch.long)], dim=1)
        return self.model(**inputs, use_cache=False).logits[0, -len(answer) - 1 : -1].log_softmax(-1)

    def start(self, **options):
        return fw.Runtime(self.folder, **{"device": "cpu", "threads": 1, "kv_cache_tokens": 2048} | options)


def processor_class(kind):
    """Pixtral's imports one function from a module that needs torchvision. The Pillow module has it too."""
    if kind != "Pixtral":
        return getattr(transformers, f"{kind}Processor")
    package = "transformers.models.pixtral"
    with patch.dict(
        sys.modules,
        {f"{package}.image_processing_pixtral": import_module(f"{package}.image_processing_pil_pixtral")},
    ):
        return import_module(f"{package}.processing_pixtral").PixtralProcessor


def processor_of(kind, image_processor, tokenizer, options):
    """Without its parts for video and audio, which need torchvision."""
    unused = {name: None for name in kind.get_attributes() if name not in ("image_processor", "tokenizer")}
    with patch.object(kind, "check_argument_for_proper_class"):
        return kind(image_processor=image_processor, tokenizer=tokenizer, **unused, **options)


@pytest.fixture(scope="module", autouse=True)
def _no_compile_worker():
    with patch("forkwright.grammar.Compiler.prepare"):
        yield


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, Tiny(name, tmp_path_factory.mktemp("tiny")))


def answers(runtime, jobs, **arguments):
    """Each job is pictures and questions about them, which are forks. All of them run together."""
    with runtime.state(temperature=0, ignore_eos=True, **arguments) as s:
        branches = []
        for trunk, (pictures, questions) in zip(s.fork(len(jobs)), jobs, strict=True):
            with trunk.user():
                for part in ("See: ", *map(fw.image, pictures)):
                    trunk += part
                for branch, question in zip(trunk.fork(len(questions)), questions, strict=True):
                    branch += question
                    branch += fw.assistant(fw.gen("x", max_tokens=3, top_logprobs=10))
                    branches.append(branch)
        return [branch.details("x") for branch in branches]


JOBS = [(PICTURES[:1], ["what is it", "why"]), (PICTURES, ["how"]), (PICTURES[::-1], ["how"])]


def check(model, found, jobs=JOBS):
    asked = [(pictures, question) for pictures, questions in jobs for question in questions]
    for (pictures, question), details in zip(asked, found, strict=True):
        tokens, logprobs = torch.tensor(details.top_logprobs).unbind(-1)
        expected = model.logprobs(pictures, question, details.token_ids).gather(1, tokens.long())
        assert_close(logprobs, expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize(
    "name", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4 with per-layer embeddings", "mistral3"]
)
def test_a_family_matches_transformers_with_the_same_bits_in_any_batch(tiny, name):
    with tiny(name).start(step_tokens=13, kv_cache_tokens=16384) as runtime:
        together, cached = answers(runtime, JOBS), answers(runtime, JOBS)
    with tiny(name).start() as runtime:
        alone = [details for job in JOBS for details in answers(runtime, [job])]
    check(tiny(name), together)
    assert [each.top_logprobs for each in together] == [each.top_logprobs for each in cached]
    assert [each.top_logprobs for each in together] == [each.top_logprobs for each in alone]
    assert all(each.usage.cached_tokens == each.usage.prompt_tokens - 1 for each in cached)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_reference_kernels_match_too(tiny, name):
    with tiny(name).start(step_tokens=13, kernels="reference") as runtime:
        check(tiny(name), answers(runtime, JOBS))


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
def test_ranks_match_too(tiny, split):
    with tiny("qwen3_vl").start(**{split: 2}) as runtime:
        check(tiny("qwen3_vl"), answers(runtime, JOBS))


def test_preemption_changes_no_bit(tiny):
    jobs = [([noise(seed)], ["why " * 9]) for seed in range(4)]
    with tiny("gemma3").start() as roomy, tiny("gemma3").start(kv_cache_tokens=128, step_tokens=16) as tight:
        assert [each.top_logprobs for each in answers(tight, jobs)] == [
            each.top_logprobs for each in answers(roomy, jobs)
        ]


def test_an_image_is_encoded_and_computed_once_and_shares_nothing_with_another(tiny, tmp_path):
    first, nearly = noise(1), noise(1)
    nearly.putpixel((0, 0), (1, 2, 3))
    ask = lambda runtime, picture: answers(runtime, [([picture], ["why " * 70])])[0].usage  # noqa: E731
    with patch.object(Vision, "encode", autospec=True, side_effect=Vision.encode) as encode:
        with tiny("qwen3_5").start(cache_dir=tmp_path) as runtime:
            usages = [each.usage for each in answers(runtime, [([first], [f"{n}?" for n in range(8)])])]
            assert sum(usage.computed_tokens for usage in usages) < usages[0].prompt_tokens + 8 * 12
            assert ask(runtime, file_of(first, "BMP")).cached_tokens > 30
            assert (encode.call_count, ask(runtime, nearly).cached_tokens < 10) == (1, True)
        with tiny("qwen3_5").start(cache_dir=tmp_path) as runtime:
            assert ask(runtime, first).cached_tokens > 256
            assert (encode.call_count, ask(runtime, noise(3)).cached_tokens < 10) == (2, True)


def test_other_streams_go_on_while_an_image_is_encoded(tiny):
    is_encoding, may_finish, encode = threading.Event(), threading.Event(), Vision.encode

    def slow(self, image):
        is_encoding.set()
        assert may_finish.wait(60)
        return encode(self, image)

    with patch.object(Vision, "encode", slow), tiny("mistral3").start() as runtime, runtime.state() as s:
        seeing, reading = s.fork(2)
        seeing += fw.user(fw.image(noise(0))) + fw.gen("x", max_tokens=1)
        assert is_encoding.wait(60)
        reading += fw.user("Hello") + fw.gen("x", max_tokens=4, ignore_eos=True)
        assert len(reading.details("x").token_ids) == 4
        may_finish.set()
