"""Has a slow job become a task, kills its server, and asks another for the result.

Usage: tasks.py PROMPT...
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any, Literal

from mcp import Client, StdioServerParameters
from mcp.client.extension import ClientExtension, ResultClaim
from mcp_types import CallToolResult, Request, RequestParams, Result


class Created(Result):
    result_type: Literal["task"]
    task_id: str


class Params(RequestParams):
    task_id: str


class Get(Request[Params, Literal["tasks/get"]]):
    method: Literal["tasks/get"] = "tasks/get"


class State(Result):
    status: str
    result: dict[str, Any] | None = None


class Tasks(ClientExtension):
    identifier = "io.modelcontextprotocol/tasks"

    def claims(self):
        async def resolve(task, _):
            return CallToolResult(content=[], structured_content={"job_id": task.task_id})

        return [ResultClaim(result_type="task", model=Created, resolve=resolve)]


def connect():
    args = ["-c", "echo $$ >pid; exec batcher-mcp"]
    server = StdioServerParameters(command="sh", args=args, env=dict(os.environ))
    return Client(server, extensions=[Tasks()])


async def main(prompts):
    async with connect() as first:
        created = await first.call_tool("submit_prompts", {"prompts": prompts})
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)
    get = Get(params=Params(task_id=created.structured_content["job_id"]))
    async with connect() as second:
        while (state := await second.session.send_request(get, State)).status == "working":
            await asyncio.sleep(0.1)
    print(json.dumps(CallToolResult.model_validate(state.result).structured_content))


asyncio.run(main(sys.argv[1:]))
