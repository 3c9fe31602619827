"""Calls the batcher through each SDK and framework, with only the base URL, key and model set.

Usage: sdks.py URL KEY MODEL...

Prints a line of JSON for each client and model, with a plain, a streamed and a structured answer.
"""

import json
import sys

import anthropic
import openai
import pydantic_ai
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

url, key, *models = sys.argv[1:]
v1 = {"base_url": f"{url}/v1", "api_key": key}


class Shade(BaseModel):
    name: str


class Colour(BaseModel):
    """The colour that is meant."""

    shade: Shade


def turn(text):
    return [{"role": "user", "content": text}]


def openai_chat(model):
    chat = openai.OpenAI(**v1).chat.completions
    yield chat.create(model=model, messages=turn("plain")).choices[0].message.content
    with chat.stream(model=model, messages=turn("streamed")) as stream:
        yield stream.get_final_completion().choices[0].message.content
    reply = chat.parse(model=model, messages=turn("structured"), response_format=Colour)
    yield reply.choices[0].message.parsed


def openai_responses(model):
    responses = openai.OpenAI(**v1).responses
    yield responses.create(model=model, input="plain").output_text
    with responses.stream(model=model, input="streamed") as stream:
        yield stream.get_final_response().output_text
    yield responses.parse(model=model, input="structured", text_format=Colour).output_parsed


def anthropic_messages(model):
    messages = anthropic.Anthropic(base_url=url, api_key=key).messages
    usual = {"model": model, "max_tokens": 1024}
    yield messages.create(**usual, messages=turn("plain")).content[0].text
    with messages.stream(**usual, messages=turn("streamed")) as stream:
        yield stream.get_final_text()
    yield messages.parse(**usual, messages=turn("structured"), output_format=Colour).parsed_output


def langchain(chat):
    yield chat.invoke("plain").text
    yield "".join(chunk.text for chunk in chat.stream("streamed"))
    yield chat.with_structured_output(Colour).invoke("structured")


def pydantic(model):
    agent = pydantic_ai.Agent(model)
    yield agent.run_sync("plain").output
    yield agent.run_stream_sync("streamed").get_output()
    yield agent.run_sync("structured", output_type=Colour).output


CLIENTS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic": anthropic_messages,
    "langchain openai": lambda model: langchain(ChatOpenAI(model=model, **v1)),
    "langchain anthropic": lambda model: langchain(
        ChatAnthropic(model=model, base_url=url, api_key=key)
    ),
    "pydantic responses": lambda model: pydantic(
        OpenAIResponsesModel(model, provider=OpenAIProvider(**v1))
    ),
    "pydantic chat": lambda model: pydantic(OpenAIChatModel(model, provider=OpenAIProvider(**v1))),
}

for model in models:
    for name, client in CLIENTS.items():
        plain, streamed, structured = client(model)
        answers = [plain, streamed, structured.shade.name]
        print(json.dumps({"client": name, "model": model, "answers": answers}))

# The first model's provider speaks OpenAI's dialect, so it can be given tools.
agent = pydantic_ai.Agent(OpenAIResponsesModel(models[0], provider=OpenAIProvider(**v1)))


@agent.tool_plain
def add(a: int, b: int) -> int:
    return a + b


listed = [openai.OpenAI(**v1), anthropic.Anthropic(base_url=url, api_key=key)]
names = [[model.id for model in client.models.list()] for client in listed]
print(json.dumps({"sum": agent.run_sync("What is 2 + 3?").output, "models": names}))
