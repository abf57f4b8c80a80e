"""Embeddings, quotes and confidence over HTTP."""

import json

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import forkwright as fw
from forkwright.runtime.options import DEFAULT_EMBEDDING_MODEL

TEXTS = ["My parcel is late.", "Où est la gare ?", "Hi", "My card is lost."]


def test_embeddings_follow_the_model_cards_recipe(runtime, sdk, model_name):
    batch = AutoTokenizer.from_pretrained(DEFAULT_EMBEDDING_MODEL)(TEXTS, padding=True, return_tensors="pt")
    with torch.inference_mode():
        states = AutoModel.from_pretrained(DEFAULT_EMBEDDING_MODEL)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))
    np.testing.assert_allclose(runtime.embed(TEXTS), expected, atol=1e-5)
    for options in ({"model": DEFAULT_EMBEDDING_MODEL}, {"model": model_name, "encoding_format": "float"}):
        reply = sdk.embeddings.create(input=TEXTS, **options)
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
        assert reply.usage.prompt_tokens == batch.attention_mask.sum()


def test_a_long_text_is_cut_only_on_request(runtime):
    with pytest.raises(fw.ContextLengthError, match="at most 256 tokens"):
        runtime.embed(["word " * 300])
    assert runtime.embed(["word " * 300], truncate=True).shape == (1, 384)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"input": [[1, 2]]}, "token ids"), ({"input": []}, "input"), ({"input": "a", "dimensions": 3}, "384")],
)
def test_a_bad_embedding_request_is_refused(sdk, options, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        sdk.embeddings.create(model=DEFAULT_EMBEDDING_MODEL, **options)


def test_a_chat_reply_has_its_quotes_spans(sdk, model_name):
    text, quote = "Ann lives in Oslo.", {"type": "string", "format": "quote", "minLength": 1}
    schema = {"type": "object", "properties": {"city": quote}, "required": ["city"]}
    request = {
        "model": model_name,
        "messages": [{"role": "user", "content": text}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}},
        "temperature": 0,
    }
    (choice,) = sdk.chat.completions.create(**request).choices
    assert text[slice(*choice.fields["/city"]["span"])] == json.loads(choice.message.content)["city"]
    *_, last = sdk.chat.completions.create(**request, stream=True)
    assert last.choices[0].fields == choice.fields
    (scored,) = sdk.chat.completions.create(**request, logprobs=True).choices
    assert 0 < scored.confidence <= scored.fields["/city"]["confidence"] <= 1
