"""Makes a call that takes longer than the SDK waits, and prints the answer. Usage: timeouts.py URL"""

import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none", timeout=1, max_retries=8)
raw = client.responses.with_raw_response.create(model="default", input="slow")
print(raw.retries_taken, raw.parse().output_text)
