"""Has the program that is named answer a batch file, and reads the output with OpenAI's types."""

import json
import subprocess
import sys
from pathlib import Path

from openai.types.chat import ChatCompletion
from openai.types.responses import Response


def chat(text, **more):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    return "/v1/chat/completions", {"messages": messages, **more}


calls = [chat(f"question {number}") for number in range(100)] + [chat("alone", stop="END")]
calls += [("/v1/responses", {"input": text}) for text in ["one", "two"]]
lines = [
    {"custom_id": str(at), "method": "POST", "url": url, "body": {"model": "scripted", **body}}
    for at, (url, body) in enumerate(calls)
]
Path("requests.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
output = subprocess.check_output([sys.argv[1], "run", "requests.jsonl"], text=True)

for request, line in zip(lines, map(json.loads, output.splitlines()), strict=True):
    assert line["custom_id"] == request["custom_id"] and line["error"] is None
    if "input" in request["body"]:
        assert Response.model_validate(line["response"]["body"]).output_text
    else:
        assert ChatCompletion.model_validate(line["response"]["body"]).choices[0].message.content
