"""Sends 100 example orders as concurrent SDK calls to a group, on a real model.

Run it under scripts/local-model.sh, with the Python of tests/clients. Usage: calls.py PROGRAMS
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

root = Path(__file__).parents[3]
programs, folder = Path(sys.argv[1]), Path(tempfile.mkdtemp())
with (root / "examples/orders.csv").open() as file:
    orders = list(csv.DictReader(file)) * 2
(folder / "prompts.txt").write_text("\n".join(order["note"] for order in orders))
config = json.loads(Path(os.environ["BATCHER_CONFIG"]).read_text())
config["groups"] = {"orders": {"system": (root / "examples/orders-system.txt").read_text()}}
config["limits"] = {"callWaitMs": 600_000}
(folder / "config.json").write_text(json.dumps(config))
places = ["--config", folder / "config.json", "--data-dir", folder / "data"]

serve = [programs / "batcher-mcp", "serve", "--listen", "0", *places]
with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(line for line in server.stderr if line.startswith("listening on")).split()[-1]
        client = [sys.executable, root / "tests/clients/concurrent_calls.py", url, "orders"]
        form = ["colour", "red", "blue", "green", "black"]
        lines = subprocess.check_output([*client, folder / "prompts.txt", *form]).splitlines()
    finally:
        server.terminate()

results = [json.loads(line) for line in lines]
answers = [json.loads(result["answer"])["colour"] for result in results]
report = subprocess.check_output([programs / "health-monitor-mcp", "report", "--json", *places])
total = json.loads(report)["total"]
right = sum(answer == order["colour"] for answer, order in zip(answers, orders, strict=True))
print(f"{right} of {len(orders)} right, in {total['requests_total']} requests")
print(f"{sum(it['tokens'] for it in results)} tokens in the callers' usage")
print(f"{total['total_tokens']} tokens in the provider's")
