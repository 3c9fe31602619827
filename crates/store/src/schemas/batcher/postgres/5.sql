-- Format version 5.

-- A list, as JSON. Their bytes are files of the submitter's data directory.
ALTER TABLE inputs ADD COLUMN attachments text;

-- What an MCP call has said of its job besides the tasks, such as the file that their rows are in.
CREATE TABLE origins (job bigint PRIMARY KEY, body text NOT NULL);

-- Calls whose reply has not been given, and which their clients may send again.
CREATE TABLE open_calls (
    job bigint PRIMARY KEY,
    digest text COLLATE "C" NOT NULL,
    process bigint, -- null once its connection has broken
    expires_at bigint NOT NULL
);
CREATE INDEX open_calls_by_digest ON open_calls (digest);

-- Calls that go on as tasks of MCP's extension.
CREATE TABLE tickets (
    id text COLLATE "C" PRIMARY KEY,
    tenant text,
    created_at bigint NOT NULL,
    body text NOT NULL,
    -- Until then, one process is making the outcome.
    claimed_until bigint,
    outcome text
);
CREATE INDEX tickets_by_age ON tickets (created_at);
