"""Libraries that speak OpenAI's API, used as their own documentation says."""

from typing import Literal

import instructor
import openai
import outlines
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from outlines.types import Regex
from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel

QUESTION = "Ada is 36 and lives in London. Give her age and her city."
SAMPLING = {"temperature": 0, "max_tokens": 200}


class Person(BaseModel):
    """A person."""

    age: int = Field(ge=0, le=120)
    city: Literal["London", "Paris"]


@pytest.fixture
def client():
    return openai.OpenAI()


@pytest.fixture
def langchain(model):
    return ChatOpenAI(model=model, **SAMPLING)


@pytest.fixture
def pydantic_ai(model):
    return OpenAIChatModel(model, settings=SAMPLING)


@pytest.mark.parametrize("mode", [instructor.Mode.TOOLS, instructor.Mode.JSON_SCHEMA])
def test_instructor(client, model, mode):
    patched = instructor.from_openai(client, mode=mode)
    arguments = {
        "model": model,
        "messages": [{"role": "user", "content": QUESTION}],
        "response_model": Person,
    }
    person = patched.create(**arguments, **SAMPLING)
    *_, streamed = patched.create_partial(**arguments, **SAMPLING)
    assert isinstance(person, Person)
    assert streamed.city in ("London", "Paris")


def test_langchain_streams(langchain):
    assert (
        "".join(piece.content for piece in langchain.stream("Say hello."))
        == langchain.invoke("Say hello.").content
    )


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structures_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Person, method=method).invoke(QUESTION), Person)


def test_langchain_calls_a_tool(langchain):
    @tool
    def weather(city: Literal["London", "Paris"]) -> str:
        """The weather in a city."""
        return f"It rains in {city}."

    question = ("user", "How is the weather in Paris?")
    reply = langchain.bind_tools([weather], tool_choice="any", parallel_tool_calls=False).invoke([question])
    result = weather.invoke(reply.tool_calls[0])
    assert result.content.startswith("It rains")
    assert langchain.bind_tools([weather], tool_choice="none").invoke([question, reply, result]).content


@pytest.mark.parametrize("output_type", [Person, NativeOutput(Person)])
def test_pydantic_ai(pydantic_ai, output_type):
    agent = Agent(pydantic_ai, output_type=output_type)
    assert isinstance(agent.run_sync(QUESTION).output, Person)
    assert isinstance(agent.run_stream_sync(QUESTION).get_output(), Person)


def test_outlines_as_openai(client, model):
    assert Person.model_validate_json(outlines.from_openai(client, model)(QUESTION, Person, **SAMPLING))


def test_outlines_as_vllm(client, model):
    generate = outlines.from_vllm(client, model)
    assert Person.model_validate_json(generate(QUESTION, Person, **SAMPLING))
    assert generate(QUESTION, Literal["London", "Paris"], **SAMPLING) in ("London", "Paris")
    assert "".join(generate.stream(QUESTION, Regex("[0-9]{2}"), **SAMPLING)).isdigit()
