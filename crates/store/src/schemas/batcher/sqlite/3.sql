-- Format version 3. A failed task now keeps its row of `inputs` until its job is purged.

-- Whether lists of jobs show it unasked. A single prompt or call is listed once it fails or is paused.
ALTER TABLE jobs ADD COLUMN listed INTEGER NOT NULL DEFAULT false;
ALTER TABLE jobs ADD COLUMN scores TEXT; -- against its submitter's own labels

CREATE INDEX unanswered ON tasks (id) WHERE state IN ('failed', 'expired');
UPDATE jobs SET listed = true WHERE total > 1 OR parked
    OR id IN (SELECT job FROM tasks WHERE state IN ('failed', 'expired'));
CREATE INDEX listed_jobs ON jobs (id) WHERE listed;

-- Counts have gained fields. Those of unfinished jobs are made anew when a process starts.
UPDATE jobs SET counts = NULL WHERE finished_at IS NULL;

-- What goes to a provider's Batch API. It belongs to the store, and no process's end ends it.
CREATE TABLE provider_batches (
    id INTEGER PRIMARY KEY,
    pool TEXT NOT NULL,
    company TEXT NOT NULL,
    job INTEGER NOT NULL,
    spec TEXT NOT NULL,
    tokens REAL NOT NULL, -- reserved, as for a request in flight
    usd REAL NOT NULL,
    filling TEXT UNIQUE, -- names the requests that may still join it
    holder INTEGER, -- the process that is taking its next step
    due_at INTEGER NOT NULL,
    body TEXT NOT NULL
);

-- Its requests, until each is settled. Their tasks are running.
CREATE TABLE deferred_requests (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    first_task INTEGER NOT NULL,
    load TEXT NOT NULL,
    body TEXT NOT NULL,
    prompts TEXT NOT NULL
);
CREATE INDEX deferred_by_batch ON deferred_requests (batch, first_task);

-- The machine whose `output_file` is meant, where several share the store.
ALTER TABLE firings ADD COLUMN machine TEXT;
