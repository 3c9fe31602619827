"""TensorZero's embedded gateway, with storage off. Usage: embedded.py BASE_URL SYSTEM

Each line of stdin says how many requests to make, and how many at a time.
"""

import asyncio
import statistics
import sys
import time
from pathlib import Path

from tensorzero import AsyncTensorZeroGateway

base_url, system = sys.argv[1:]
Path("tensorzero.toml").write_text(f"""
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false

[models.scripted]
routing = ["scripted"]

[models.scripted.providers.scripted]
type = "openai"
api_base = "{base_url}/"
model_name = "scripted"
api_key_location = "none"
""")


async def ask(gateway, number):
    started = time.perf_counter()
    question = {"system": system, "messages": [{"role": "user", "content": f"question {number}"}]}
    stream = await gateway.inference(model_name="scripted", input=question, stream=True)
    assert [chunk async for chunk in stream if chunk.content]
    return time.perf_counter() - started


async def series(gateway, numbers):
    return [await ask(gateway, number) for number in numbers]


async def main():
    gateway = await AsyncTensorZeroGateway.build_embedded(config_file="tensorzero.toml")
    for line in sys.stdin:
        tasks, step = map(int, line.split())
        times = await asyncio.gather(*(series(gateway, range(n, tasks, step)) for n in range(step)))
        print("median", statistics.median(took for some in times for took in some), flush=True)


asyncio.run(main())
