"""Real weights: against transformers, and by every way in."""

import base64
import json

import anthropic
import httpx
import openai
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor
from typer.testing import CliRunner

import forkwright as fw
from forkwright.cli import app
from forkwright.programs.interface import ProgramInterface
from tests.pictures import MODEL, file_of, sign
from tests.puppet import serving_in_process

CAT, DOG = sign("CAT"), sign("DOG")
DATA = base64.b64encode(file_of(CAT)).decode()
URL, QUESTION = f"data:image/png;base64,{DATA}", "What is written here?"
WORD = {"type": "object", "properties": {"word": {"enum": ["DOG", "CAT"]}}, "required": ["word"]}


@fw.program
def caption(s: fw.State, picture: str) -> str:
    s += fw.user(fw.image(picture), "What is written here?") + fw.gen("word", max_tokens=8, temperature=0)
    return s["word"]


@pytest.fixture(scope="module")
def seeing():
    """Each image is one tile, and not 17, since each takes more than a second to encode."""
    with fw.Runtime(MODEL, device="cpu", kv_cache_tokens=4096, max_image_side=512, step_tokens=48) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def seeing_url(seeing):
    with serving_in_process(seeing, programs={"caption": ProgramInterface(caption)}) as url:
        yield url


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(MODEL)


def inputs_of(processor, pictures, question, side):
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=[pictures], return_tensors="pt", size={"longest_edge": side})


def test_log_probabilities_match_through_chunks_a_cache_hit_and_a_fork(seeing, processor):
    @fw.program
    def ask(s, pictures, questions):
        with s.user():
            for picture in pictures:
                s += fw.image(picture)
            forks = s.fork(len(questions))
        for branch, question in zip(forks, questions, strict=True):
            branch += question
            branch += fw.assistant(fw.gen("x", max_tokens=4, top_logprobs=10, temperature=0, ignore_eos=True))
        return [branch.details("x") for branch in forks]

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    why, one = seeing.run(ask([CAT], ["Why?", QUESTION])).value
    (two,) = seeing.run(ask([CAT, DOG], [QUESTION])).value
    assert min(why.usage.cached_tokens + one.usage.cached_tokens, two.usage.cached_tokens) > 64
    for pictures, question, details in (
        ([CAT], "Why?", why),
        ([CAT], QUESTION, one),
        ([CAT, DOG], QUESTION, two),
    ):
        inputs = inputs_of(processor, pictures, question, 512)
        assert details.usage.prompt_tokens == inputs.pop("attention_mask").shape[1]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([details.token_ids])], dim=1)
        with torch.inference_mode():
            expected = model(**inputs).logits[0, -5:-1].log_softmax(-1)
        tokens, logprobs = torch.tensor(details.top_logprobs).unbind(-1)
        assert_close(logprobs, expected.gather(1, tokens.long()), rtol=0, atol=0.015)


def test_tiles_get_the_ids_that_transformers_gives(processor):
    with fw.Runtime(MODEL, device="cpu", kv_cache_tokens=2048) as runtime, runtime.state() as s:
        s += fw.user(fw.image(CAT), QUESTION)
        with s.assistant():
            ids = s._context(s._describe(with_tokens=True)).token_ids
    assert ids == inputs_of(processor, [CAT], QUESTION, 2048)["input_ids"][0].tolist()


def test_every_api_takes_an_image(seeing_url):
    sdk = openai.OpenAI(base_url=f"{seeing_url}/v1", api_key="unused")
    body = {"model": "puppet", "extra_body": {"temperature": 0}}
    parts = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": QUESTION}]
    items = [
        {
            "role": "user",
            "content": [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": QUESTION}],
        }
    ]
    blocks = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        parts[1],
    ]
    choices = {"type": "choice", "instructions": "Which?", "choices": [{"value": "DOG"}, {"value": "CAT"}]}
    with sdk, anthropic.Anthropic(base_url=seeing_url, api_key="unused") as other:
        first = sdk.responses.create(input=items, max_output_tokens=8, **body)
        texts = {
            first.output_text,
            sdk.chat.completions.create(messages=[{"role": "user", "content": parts}], max_tokens=8, **body)
            .choices[0]
            .message.content,
            other.messages.create(messages=[{"role": "user", "content": blocks}], max_tokens=8, **body)
            .content[0]
            .text,
            httpx.post(f"{seeing_url}/v1/programs/caption", json={"args": {"picture": URL}}).json()["value"],
        }
        chained = sdk.responses.create(
            input="Sure?", previous_response_id=first.id, max_output_tokens=1, **body
        )
        assert sdk.decisions.create(input=items, questions=[choices], **body).answers[0].choice == "CAT"
    assert len(texts) == 1
    assert "CAT" in first.output_text.upper()
    assert chained.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_the_server_opens_no_path_and_fetches_no_address(seeing_url, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    for place in (str(path), path.as_uri(), f"{seeing_url}/health"):
        content = [{"type": "image_url", "image_url": {"url": place}}]
        for route, body in (
            ("chat/completions", {"messages": [{"role": "user", "content": content}]}),
            ("programs/caption", {"args": {"picture": place}}),
            ("programs/caption", {"args": {"picture": place}, "stream": True}),
        ):
            reply = httpx.post(f"{seeing_url}/v1/{route}", json=body)
            assert (reply.status_code, "data: URL" in reply.text) == (400, True)


def test_an_image_goes_through_connect_a_saved_state_messages_and_a_trace(seeing, seeing_url, tmp_path):
    result = {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": URL}}]}
    with fw.connect(seeing_url) as remote:
        with remote.state() as s:
            s += fw.user("An <image>: ", fw.image(CAT)) + fw.messages([result])
            s.save(tmp_path / "state")
            expected = s.text(), s.messages(), s.tokens_left()
        trace = remote.run(fw.extract(WORD)(fw.image(CAT))).trace.html()
    with seeing.state(saved=tmp_path / "state") as restored, seeing.state() as s:
        s += fw.messages(restored.messages())
        assert [(each.text(), each.messages(), each.tokens_left()) for each in (restored, s)] == [
            expected
        ] * 2
    assert 4080 - 2 * 64 - 60 < expected[2] < 4080 - 2 * 64
    assert trace.count('<img src="data:image/jpeg;base64,') == 1


def test_extract_reads_a_folder_of_pictures_and_pdfs(seeing_url, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    CAT.save(folder / "a.png")
    DOG.save(folder / "b.pdf")
    (folder / "c.jpg").write_bytes(file_of(CAT, "JPEG")[:-99])
    (schema := tmp_path / "schema.json").write_text(
        json.dumps(WORD | {"properties": {"word": {"type": "string"}}})
    )
    arguments = [
        "--schema",
        schema,
        "--url",
        seeing_url,
        "--output",
        tmp_path / "out.jsonl",
        "--instruction",
        QUESTION,
    ]
    CliRunner().invoke(app, list(map(str, ["extract", folder, *arguments])), catch_exceptions=False)
    cat, dog, cut = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["value"]["word"].upper() for row in (cat, dog)] == ["CAT", "DOG"]
    assert "c.jpg: The image is truncated" in cut["error"]
