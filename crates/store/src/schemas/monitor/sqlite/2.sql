-- Format version 2. Each job as it was when it last ended. Unfinished ones are in the snapshot.
CREATE TABLE jobs (
    key TEXT PRIMARY KEY,
    company TEXT NOT NULL,
    is_single INTEGER NOT NULL, -- these are many, and must not push the others out
    at INTEGER NOT NULL,
    summary TEXT NOT NULL
) STRICT;
CREATE INDEX jobs_by_company ON jobs (company, is_single, at);
CREATE INDEX jobs_by_time ON jobs (is_single, at);
