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
