"""Submits each argument as a prompt, flushes, and prints what both servers then say.

Usage: main_job.py legacy|auto PROMPT...
"""

import asyncio
import json
import os
import sys
from typing import Any

from mcp import Client, StdioServerParameters


def connect(program: str, mode: str) -> Client:
    return Client(StdioServerParameters(command=program, env=dict(os.environ)), mode=mode)


async def call(server: Client, tool: str, **arguments: object) -> Any:
    result = await server.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.structured_content


async def main(mode: str, *prompts: str) -> None:
    async with (
        connect("batcher-mcp", mode) as batcher,
        connect("health-monitor-mcp", mode) as monitor,
    ):
        await batcher.list_tools()
        for prompt in prompts:
            await call(batcher, "submit_prompt", prompt=prompt, group="six")
        flushed = await call(batcher, "flush_group", group="six")

        # The monitor hears of a task shortly after it ends.
        for _ in range(300):
            total = (await call(monitor, "aggregate_company_metrics"))["total"]
            if total["task_count"] == len(prompts):
                break
            await asyncio.sleep(0.1)
        seen = {"revision": batcher.protocol_version, "flushed": flushed, "total": total}
        print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
