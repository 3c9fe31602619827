"""Has the vendors' SDKs use the scripted Batch APIs, and validate every reply. Usage: batch_apis.py URL"""

import json
import sys

import anthropic
import openai
from openai.types.chat import ChatCompletion

url, ids = sys.argv[1], ["run", "expire", "fail"]
body = {"model": "scripted", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}

client = openai.OpenAI(base_url=url, api_key="none", _strict_response_validation=True)
lines = [
    {"custom_id": it, "method": "POST", "url": "/v1/chat/completions", "body": body} for it in ids
]
content = "".join(json.dumps(line) + "\n" for line in lines).encode()
upload = client.files.create(file=("lines.jsonl", content), purpose="batch")
order = {"input_file_id": upload.id, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
made = [client.batches.create(**order, metadata={"tag": "x"}) for _ in range(5)]
assert client.batches.cancel(made[1].id).status == "cancelling"
assert [it.id for it in client.batches.list()] == [it.id for it in reversed(made)]
batch = client.batches.retrieve(made[0].id)
assert (batch.status, batch.metadata, batch.request_counts.completed) == (
    "expired",
    {"tag": "x"},
    1,
)
result = json.loads(client.files.content(batch.output_file_id).text)
print(ChatCompletion.model_validate(result["response"]["body"]).choices[0].message.content)
assert len(client.files.content(batch.error_file_id).text.splitlines()) == 2
assert all(client.files.delete(it.id).deleted for it in list(client.files.list()))

home = url.removesuffix("/v1")
batches = anthropic.Anthropic(
    base_url=home, api_key="none", _strict_response_validation=True
).messages.batches
made = [
    batches.create(requests=[{"custom_id": it, "params": body} for it in ids]) for _ in range(5)
]
assert batches.cancel(made[1].id).processing_status == "canceling"
assert [it.id for it in batches.list()] == [it.id for it in reversed(made)]
results = {it.custom_id: it.result for it in batches.results(made[0].id)}
assert [results[it].type for it in ids] == ["succeeded", "expired", "errored"]
assert results["fail"].error.error.type == "api_error"
print(results["run"].message.content[0].text)
assert all(batches.delete(it.id).id == it.id for it in made)
