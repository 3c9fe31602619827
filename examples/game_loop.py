"""Game characters that share one request, and act on the world as it is when it leaves.

Needs `pip install mcp`, `batcher-mcp` on PATH, and a provider. To try it without one:

    PATH="$PWD/target/release:$PATH" scripts/local-model.sh python3 examples/game_loop.py
"""

import asyncio
import json
import os

from mcp import Client, StdioServerParameters

TICK_SECONDS = 0.2
DECISION = {
    "group": "village",
    "system": 'Choose what the villager does next. Answer as {"action": "..."}.',
    # Rendered when the request leaves, not when the task is submitted.
    "template": "{{ vars.name }} is in the village. {{ state.world.news }}",
    "schema": {
        "type": "object",
        "properties": {"action": {"enum": ["work", "rest", "fight", "flee"]}},
        "required": ["action"],
    },
    "supersede": True,
    "stream": True,
}


async def announce(batcher: Client, news: str) -> None:
    print(news)
    await batcher.call_tool("set_state", {"key": "world", "value": {"news": news}})


async def decide(batcher: Client, name: str, priority: int) -> None:
    async def act(progress: float, total: float | None, message: str | None) -> None:
        event = json.loads(message or "{}")
        if event.get("type") == "command":
            print(f"{name}: {event['value']['action']}")

    arguments = DECISION | {"agent": name, "vars": {"name": name}, "priority": priority}
    result = await batcher.call_tool("submit_prompt", arguments, progress_callback=act)
    if result.is_error:
        print(f"{name} was refused: {result.content}")
    elif result.structured_content["status"] != "done":
        task = result.structured_content
        print(f"({name}'s thought is {task['status']})", task.get("error", ""))


async def main() -> None:
    server = StdioServerParameters(command="batcher-mcp", env=dict(os.environ))
    async with Client(server) as batcher, asyncio.TaskGroup() as group:
        await announce(batcher, "All is quiet.")
        thoughts = [group.create_task(decide(batcher, n, 2)) for n in ("Ada", "Brom", "Cleo")]
        await asyncio.sleep(TICK_SECONDS)

        # Brom's urgent thought replaces his idle one. The others learn the news without asking.
        await announce(batcher, "A wolf attacks Brom!")
        thoughts.append(group.create_task(decide(batcher, "Brom", 9)))
        while not all(thought.done() for thought in thoughts):
            await asyncio.sleep(TICK_SECONDS)
            await batcher.call_tool("flush_group", {"group": "village", "wait_ms": 0})


if __name__ == "__main__":
    asyncio.run(main())
