"""Small templates that treat tools as each family's own does, for families whose files need a licence."""

# ruff: noqa: E501

HERMES = """
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' + m.content }}
{%- for call in m.tool_calls or [] %}
{{- ('\n' if m.content or not loop.first else '') + '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

THINKS_FIRST = HERMES + "{% if add_generation_prompt %}{{ '<think>\n' }}{% endif %}"

LLAMA = """
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if m.tool_calls %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{{- {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}
{%- else %}{{ m.content }}{% endif %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

MISTRAL = """
{%- if tools %}{{ '[AVAILABLE_TOOLS] ' + tools | tojson }}{% endif %}
{%- for m in messages %}
{%- for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}
{%- if id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}
{%- endfor %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if m.tool_calls %}{{ '[TOOL_CALLS] ' + m.tool_calls | map(attribute='function') | list | tojson }}
{%- else %}{{ m.content }}{% endif %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def _with_turns(reply, start=""):
    """A template whose assistant turns are the Jinja text `reply`, for the message `m`."""
    return (
        start + "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


HARMONY = _with_turns(
    "{% for call in m.tool_calls or [] %} to=functions.{{ call.function.name }}<|channel|>commentary json<|message|>"
    "{{ call.function.arguments | tojson }}{% else %}<|channel|>final<|message|>{{ m.content }}{% endfor %}"
)
GEMMA = _with_turns(
    "{{ m.content }}{% for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}{{ '{' }}"
    """{% for key, value in call.function.arguments.items() %}{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}"""
    "{% endfor %}}<tool_call|>{% endfor %}"
)
QWEN_XML = _with_turns(
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}"
)
RESPONSE = _with_turns("{{ m.content }}", "Use <think></think>, then <response></response>.")
