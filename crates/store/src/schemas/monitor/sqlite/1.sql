-- Every number from `low` to `high` of this source has been recorded.
CREATE TABLE seen (
    source TEXT NOT NULL,
    low INTEGER NOT NULL,
    high INTEGER NOT NULL,
    PRIMARY KEY (source, low)
) STRICT, WITHOUT ROWID;

-- The events of the `width` milliseconds from `start`; width 0 holds those of all time.
-- An empty group or provider means none.
CREATE TABLE rollups (
    width INTEGER NOT NULL,
    start INTEGER NOT NULL,
    company TEXT NOT NULL,
    group_name TEXT NOT NULL,
    provider TEXT NOT NULL,
    tally TEXT NOT NULL,
    PRIMARY KEY (width, start, company, group_name, provider)
) STRICT;

-- The latest that any batcher sent. They share their queues, so one is enough.
CREATE TABLE snapshot (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    at INTEGER NOT NULL,
    snapshot TEXT NOT NULL
) STRICT;

-- `calls` and `failed` also count the calls that have been pruned.
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    company TEXT NOT NULL,
    calls INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    last_at INTEGER NOT NULL DEFAULT 0,
    -- Someone has spoken since the last call.
    after_message INTEGER NOT NULL DEFAULT 0,
    UNIQUE (name, company)
) STRICT;

CREATE TABLE calls (
    id INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    call_id TEXT,
    tool TEXT NOT NULL,
    summary TEXT NOT NULL,
    status TEXT NOT NULL,
    at INTEGER NOT NULL,
    duration_ms INTEGER,
    after_message INTEGER NOT NULL
) STRICT;
CREATE INDEX calls_in_order ON calls (session);
CREATE UNIQUE INDEX calls_by_id ON calls (session, call_id) WHERE call_id IS NOT NULL;

CREATE TRIGGER calls_go_with_their_session AFTER DELETE ON sessions BEGIN
    DELETE FROM calls WHERE session = old.id;
END;
