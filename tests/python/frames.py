"""Each kind of table, against the scripted model of `tests/suite/python.rs`."""

import datetime
import warnings

import llm_batcher
import pandas as pd
import polars as pl

IDEA = "idea, or wish"
ASK = {"template": "{{ item.text }}", "choices": ["bug", IDEA], "guarantee": 0.95}
TEXTS = ["a crash", None, "dark mode", "naïve 😀 crash\n"] * 30
ANSWERS = ["bug", None, IDEA, "bug"] * 30


def failure(rows, **options):
    try:
        llm_batcher.run(rows, **options)
    except llm_batcher.BatcherError as error:
        return error
    raise AssertionError("it did not fail")


frame = pd.DataFrame(
    {
        "text": TEXTS,
        "status": pd.Categorical(["open", "shut"] * 60),
        "count": pd.array([1, None] * 60, dtype="Int64"),
        "at": pd.to_datetime(["2026-03-01", None] * 60),
        7: [0.1, float("nan")] * 60,
    },
    index=pd.Index(["z", "y", "z"] * 40, name="key"),
)
before = frame.copy()
out = llm_batcher.run(frame, **ASK)
pd.testing.assert_frame_equal(frame, before)
pd.testing.assert_frame_equal(out.iloc[:, :5], before)
assert list(out.columns[5:]) == ["answer", "status_2", "error"]
assert [None if pd.isna(it) else it for it in out["answer"]] == ANSWERS
assert llm_batcher.last_summary()["label_counts"]["answer"]["bug"]["count"] == 60

sample = llm_batcher.run(frame, **ASK, sample=8, output="try.xlsx")
assert len(sample) == 8
assert list(sample["answer"] == "bug") == ["crash" in text for text in sample["text"]]
assert llm_batcher.run(frame, **ASK, dry_run=True)["already_done"] == 90

frame = pl.DataFrame({"text": TEXTS, "at": [datetime.date(2026, 3, 1), None] * 60})
out = llm_batcher.run(frame, **ASK)
assert out.select(frame.columns).equals(frame) and out["answer"].to_list() == ANSWERS

fields = ["size:integer", "due:date", "sure:yes-no"]
out = llm_batcher.run(frame[:2], template="{{ item.text }} {{ item.at }}", fields=fields)
assert out.select("size", "due", "sure").rows() == [
    (len("a crash 2026-03-01"), datetime.date(2026, 3, 1), None),
    (None, None, None),
]

assert [row["answer"] for row in llm_batcher.run(TEXTS, **ASK)] == ANSWERS
missing = [{"text": it} for it in [pd.NA, pd.NaT, float("nan"), "a crash"]]
assert [row["status"] for row in llm_batcher.run(missing, **ASK)] == ["skipped"] * 3 + ["done"]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    out = llm_batcher.run([{"prompt": "a crash", "n": 1}, {"prompt": "Refuse"}])
assert out[0] == {"prompt": "a crash", "n": 1, "answer": "bug", "status": "done", "error": None}
assert "Not this one" in out[1]["error"] and "1 of 2 rows failed" in str(caught[0].message)

for narrow in [
    pd.DataFrame({"x": [0.1, None]}, dtype="float32"),
    pl.DataFrame({"x": [0.1, None]}, schema={"x": pl.Float32}),
]:
    assert llm_batcher.run(narrow, template="{{ item.x }}", dry_run=True)["prompt"].endswith("0.1")
assert llm_batcher.run(["one"], template="{{ item }}!", dry_run=True)["prompt"].endswith("one!")

assert "twice" in str(failure(pd.DataFrame([["a", "b"]], columns=["text"] * 2), **ASK))
assert "system_file" in str(failure(["a"], system="Long. " * 1_000_000))
assert failure(["Refuse"]).code == "refused"
assert "did you mean `text`" in str(failure(frame, template="{{ item.txt }}"))
assert "--guarantee" in str(failure(frame, garantee=0.9))
