-- Format version 7.

-- A list, as JSON. Their bytes are files of the data directory.
ALTER TABLE inputs ADD COLUMN attachments TEXT;

-- What an MCP call has said of its job besides the tasks, such as the file that their rows are in.
CREATE TABLE origins (job INTEGER PRIMARY KEY, body TEXT NOT NULL);

-- Calls whose reply has not been given, and which their clients may send again.
CREATE TABLE open_calls (
    job INTEGER PRIMARY KEY,
    digest TEXT NOT NULL,
    process INTEGER, -- null once its connection has broken
    expires_at INTEGER NOT NULL
);
CREATE INDEX open_calls_by_digest ON open_calls (digest);

-- Calls that go on as tasks of MCP's extension.
CREATE TABLE tickets (
    id TEXT PRIMARY KEY,
    tenant TEXT,
    created_at INTEGER NOT NULL,
    body TEXT NOT NULL,
    -- Until then, one process is making the outcome.
    claimed_until INTEGER,
    outcome TEXT
);
CREATE INDEX tickets_by_age ON tickets (created_at);
