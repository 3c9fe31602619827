"""A cell in a real Jupyter kernel is interrupted, and run again."""

from jupyter_client.manager import start_new_kernel

CELL = """
import llm_batcher, pandas
frame = pandas.DataFrame({"text": [f"row {number}" for number in range(30)]})
out = llm_batcher.run(frame, template="{{ item.text }}")
assert out["answer"].notna().all() and llm_batcher.last_summary()["reused"] == 20
"""

manager, client = start_new_kernel()
try:
    shown = []

    def interrupt_at_progress(message):
        shown.append(message["content"].get("text", ""))
        if "20/30" in shown[-1]:
            manager.interrupt_kernel()

    reply = client.execute_interactive(CELL, output_hook=interrupt_at_progress, timeout=60)
    assert reply["content"].get("ename") == "KeyboardInterrupt", reply["content"]
    assert "Paused with 10 to go" in "".join(shown), shown
    reply = client.execute_interactive(CELL, timeout=60)
    assert reply["content"]["status"] == "ok", reply["content"]
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
