"""Our rendering of chat templates, against transformers'."""

import os
from functools import partial
from itertools import product
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.runtime.text.jinja import REASONING_KEYS, JinjaTemplate, sandbox
from tests.runtime.text.tiny_tokenizers import byte_level

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "<é> & 'b'"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does.", "parameters": SCHEMA}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"city": "Zürich"}}}
SYSTEM, USER, ANSWER = (
    {"role": role, "content": f" {role} <é>\n"} for role in ("system", "user", "assistant")
)
RESULT = {"role": "tool", "content": "Sun", "tool_call_id": "call00001"}
CHATS = [
    [USER],
    [SYSTEM, USER, ANSWER, USER],
    [USER, USER, SYSTEM],
    [USER, ANSWER | {"tool_calls": None}],
    [USER, ANSWER | {"content": "", "tool_calls": [CALL]}, RESULT, ANSWER],
    [USER, ANSWER | {key: key for key in REASONING_KEYS}],
    *([USER, ANSWER | {key: "Hm."}] for key in REASONING_KEYS),
]
OPTIONS = [
    {},
    {"add_generation_prompt": True},
    {"add_generation_prompt": True, "tools": TOOLS, "enable_thinking": False},
    {"tools": TOOLS, "reasoning_effort": "low", "name": "x", "options": [1]},
]
TEMPLATES = [
    "{{ messages }} {{ tools }} {{ documents }} {{ add_generation_prompt }} {{ bos_token }} {{ pad_token }}",
    "{{ messages | tojson }}{{ tools | tojson(true, 1) }}{{ tools | tojson(separators=',:', sort_keys=1) }}",
    "  {% for m in messages %}\n {% if loop.index > 2 %}{% break %}{% endif %}\n{{ m.role }}\n{% endfor %}\n",
    "{% set a = 1 %}{% generation %}{% set a = 2 %} {{ a }}\n{% endgeneration %}{{ a }}",
    "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n.a }} {{ n }} {{ n.b }}",
    "{{ dict([(1, 2)], a=3) }} {{ dict.fromkeys('ab', 1) }} {{ strftime_now('%Y') }} {{ name }}{{ options }}",
    "{{ raise_exception('No.') }}",
    "{{ messages.append(1) }}",
    "{{ dict.clear(messages[0]) }}",
    "{{ namespace(__html__=1) }}",
    "{% set n = namespace() %}{% set n._a = 1 %}",
    "{% broken",
    {"default": "plain", "tool_use": "with tools"},
    {"tool_use": "with tools"},
]


def outcome(render):
    try:
        return render()
    except Exception:
        return None


def assert_renders_alike(template):
    tokenizer = byte_level.__wrapped__(template)
    ours = JinjaTemplate(TokenizerData.of(tokenizer))
    for chat, options in product(CHATS, OPTIONS):
        expected = outcome(partial(tokenizer.apply_chat_template, chat, tokenize=False, **options))
        assert outcome(partial(ours.render, chat, **options)) == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_renders_or_fails_as_in_transformers(template):
    assert_renders_alike(template)


def test_published_templates_render_as_in_transformers(tokenizer):
    """Set CHAT_TEMPLATES to a folder of `.jinja` files to compare those too."""
    files = Path(folder).glob("*.jinja") if (folder := os.environ.get("CHAT_TEMPLATES")) else ()
    for template in [tokenizer.chat_template, *(file.read_text() for file in files)]:
        assert_renders_alike(template)


def test_a_template_is_offered_all_that_transformers_offers():
    def offers(environment):
        tags = {tag for extension in environment.extensions.values() for tag in extension.tags}
        return [set(names) for names in (tags, environment.globals, environment.filters, environment.tests)]

    assert offers(sandbox()) == offers(_compile_jinja_template("").environment)
