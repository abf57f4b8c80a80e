"""Agent libraries on their default routes. Each must call a tool, and answer from its result."""

import asyncio
import json

import agents
import anthropic
import dspy
import litellm
import pydantic_ai
import pytest

QUESTION = "What is the weather in Paris?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": SCHEMA}

streamed_and_whole = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is 23 degrees in {city}."


@pytest.fixture(scope="module")
def loop():
    """The SDK keeps one HTTP client, which works on only one event loop."""
    with asyncio.Runner() as runner:
        yield runner


@streamed_and_whole
def test_the_openai_agents_sdk(model, stream, loop):
    settings = agents.ModelSettings(temperature=0)
    # Its default provider reads what precedes a slash as the name of a provider.
    agent = agents.Agent(
        "Forecaster",
        model=f"openai/{model}",
        tools=[agents.function_tool(get_weather)],
        model_settings=settings,
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    assert "23" in loop.run(run()).final_output


@streamed_and_whole
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(model, provider, stream):
    settings = {"temperature": 0, "max_tokens": 200}
    agent = pydantic_ai.Agent(f"{provider}:{model}", tools=[get_weather], model_settings=settings)
    assert "23" in (
        agent.run_stream_sync(QUESTION).get_output() if stream else agent.run_sync(QUESTION).output
    )


@streamed_and_whole
def test_anthropic(model, stream):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=model,
        max_tokens=200,
        tools=[anthropic.beta_tool(get_weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=stream,
        extra_body={"temperature": 0},
    )
    assert "23" in runner.until_done().content[0].text


@streamed_and_whole
@pytest.mark.parametrize("provider", ["openai", "openai/responses", "anthropic"])
def test_litellm(model, provider, stream):
    messages, tools = [{"role": "user", "content": QUESTION}], [{"type": "function", "function": FUNCTION}]

    def reply():
        response = litellm.completion(
            f"{provider}/{model}", messages, tools=tools, temperature=0, stream=stream
        )
        return (litellm.stream_chunk_builder(list(response)) if stream else response).choices[0].message

    messages.append(reply())
    (call,) = messages[-1].tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert "23" in reply().content


@streamed_and_whole
def test_dspy(model, stream):
    program = dspy.ReAct("question -> answer", tools=[get_weather], max_iters=2)

    async def last_of_stream():
        return [each async for each in dspy.streamify(program)(question=QUESTION)][-1]

    # This small model cannot write DSPy's XML. DSPy then falls back to JSON by itself, but not in a stream.
    adapter = dspy.JSONAdapter() if stream else None
    with dspy.context(
        lm=dspy.LM(f"openai/{model}", temperature=0, max_tokens=300, cache=False), adapter=adapter
    ):
        prediction = asyncio.run(last_of_stream()) if stream else program(question=QUESTION)
    assert "23" in prediction.answer
