"""Checks the quick start's delivery and accounting. A model this small is often wrong, so
neither its answers nor the size of the saving are judged.

Usage: real_model.py ANSWERS_JSONL METRICS_JSON
"""

import json
import sys
from pathlib import Path

answers, metrics = (Path(name).read_text() for name in sys.argv[1:])
orders = (Path(__file__).parent.parent / "examples/orders.csv").read_text().splitlines()[1:]
tasks = [json.loads(line) for line in answers.splitlines()]
total = json.loads(metrics)["total"]

assert len({task["id"] for task in tasks}) == len(tasks) == len(orders), tasks
for task in tasks:
    assert task["status"] == "done", task
    assert task["answer"] in ("red", "blue", "green", "black"), task

batched = sum(task["batch_size"] > 1 for task in tasks)
assert total["task_count"] == len(orders), total
assert total["success_rate"] == 100, total
assert total["batched_prompts_total"] == batched, total
# A lone task's retry is a request that batching neither saved nor caused.
retries = sum(task["attempts"] - 1 for task in tasks)
assert 0 <= total["requests_saved"] + total["requests_total"] - len(orders) <= retries, total
assert total["total_tokens"] > 0, total
assert "audit_agreement" in total, total
