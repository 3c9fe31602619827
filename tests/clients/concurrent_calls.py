"""Makes a call for each line of a file, all at once, and prints each answer with its usage.

Usage: concurrent_calls.py URL MODEL FILE [FIELD CHOICE...]

With a FIELD, each answer is an object that has one of the CHOICEs there.
"""

import asyncio
import json
import sys
from pathlib import Path

from openai import AsyncOpenAI

url, model, file, *form = sys.argv[1:]
client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
options = {}
if form:
    field, *choices = form
    schema = {"type": "object", "properties": {field: {"enum": choices}}, "required": [field]}
    wrapped = {"name": "answer", "schema": schema}
    options["response_format"] = {"type": "json_schema", "json_schema": wrapped}


async def ask(prompt):
    messages = [{"role": "user", "content": prompt}]
    reply = await client.chat.completions.create(model=model, messages=messages, **options)
    return {"answer": reply.choices[0].message.content, "tokens": reply.usage.total_tokens}


async def main():
    for result in await asyncio.gather(*map(ask, Path(file).read_text().splitlines())):
        print(json.dumps(result))


asyncio.run(main())
