"""Sends what real clients send besides a prompt, through the vendors' SDKs, and prints the answers.

Usage: habits.py URL
"""

import json
import sys

import anthropic
import openai

url = sys.argv[1]
responses = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).responses
chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).chat.completions
messages = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages
user = [{"role": "user", "content": "Look."}]


def with_a_tool(stream):
    """Gives back the model's tool call, with an image for its output."""
    asked = {
        "model": "gemini",
        "tools": [{"type": "function", "name": "look", "parameters": {"type": "object"}}],
        "reasoning": {"summary": "auto"},
        "extra_body": {"client_metadata": {"turn": "1"}},
    }
    if stream:
        with responses.stream(input=user, **asked) as events:
            call = events.get_final_response().output[-1]
    else:
        call = responses.create(input=user, **asked).output[-1]
    image = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    turn = [
        {"type": "function_call", "call_id": call.call_id, "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": call.call_id, "output": image},
    ]
    return responses.create(input=user + turn, **asked).output_text


rules = [{"type": "text", "text": "Rules. " * 3000, "cache_control": {"type": "ephemeral"}}]
marked = chat.create(model="claude", messages=[{"role": "system", "content": rules}, *user])
thinking = {"type": "enabled", "budget_tokens": 1024}
thought = messages.create(model="claude", messages=user, max_tokens=2000, thinking=thinking)
seen = {
    "tool": [with_a_tool(False), with_a_tool(True)],
    "marked": marked.choices[0].message.content,
    "thought": thought.content[0].text,
    "tokens": messages.count_tokens(model="claude", messages=user).input_tokens,
}
print(json.dumps(seen))
