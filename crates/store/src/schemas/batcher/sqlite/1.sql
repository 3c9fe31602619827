-- Format version 1. Times are epoch milliseconds.

CREATE TABLE meta (
    source TEXT NOT NULL,       -- names this store in event IDs
    unfinished INTEGER NOT NULL -- tasks, counted here so that the limit needs no scan
);
INSERT INTO meta VALUES (lower(hex(randomblob(8))), 0);

CREATE TABLE processes (
    id INTEGER PRIMARY KEY,
    seen_at INTEGER NOT NULL,
    state TEXT NOT NULL -- live, silent (its lease ran out) or dead
);

-- One provider account: a URL, a model and a key, hashed.
CREATE TABLE pools (
    key TEXT PRIMARY KEY,
    credits TEXT NOT NULL DEFAULT '{}',
    clock REAL NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- A company's standing in a pool.
CREATE TABLE shares (
    id INTEGER PRIMARY KEY,
    pool TEXT NOT NULL,
    company TEXT NOT NULL,
    service REAL NOT NULL DEFAULT 0,
    turns TEXT NOT NULL DEFAULT '{}',
    busy INTEGER NOT NULL DEFAULT 0, -- may have ready tasks; cleared when found to have none
    UNIQUE (pool, company)
);
CREATE INDEX shares_in_line ON shares (pool, service) WHERE busy;

-- The part of a share that the same processes may send.
CREATE TABLE desks (
    id INTEGER PRIMARY KEY,
    share INTEGER NOT NULL,
    route TEXT NOT NULL,
    owner INTEGER NOT NULL,  -- the only process that may send, or 0 for any on the route
    keeper INTEGER NOT NULL, -- a process known to be able to
    UNIQUE (share, route, owner)
);

CREATE TABLE groups (
    id INTEGER PRIMARY KEY,
    company TEXT NOT NULL,
    name TEXT NOT NULL,
    closes_at INTEGER,
    UNIQUE (company, name)
);
CREATE INDEX open_windows ON groups (closes_at) WHERE closes_at IS NOT NULL;

-- Instructions and settings, stored once however many jobs repeat them.
CREATE TABLE specs (hash TEXT PRIMARY KEY, body TEXT NOT NULL);

-- Tasks that may share a request. A job without a group is a lane of its own: its ID, negated.
CREATE TABLE lanes (
    id INTEGER PRIMARY KEY,
    spec TEXT NOT NULL,
    grp INTEGER NOT NULL,
    desk INTEGER NOT NULL,
    UNIQUE (spec, grp, desk)
);

-- One submission. Its tasks have consecutive IDs.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    company TEXT NOT NULL,
    group_name TEXT,
    spec TEXT NOT NULL,
    priority INTEGER NOT NULL,
    form TEXT NOT NULL, -- how its inputs become prompts
    keeping TEXT NOT NULL, -- what becomes of it without its submitter
    submitter INTEGER NOT NULL,
    parked INTEGER NOT NULL DEFAULT 0,
    first_task INTEGER NOT NULL,
    total INTEGER NOT NULL,
    pending INTEGER NOT NULL,
    idempotency_key TEXT,
    fingerprint TEXT,
    submitted_at INTEGER NOT NULL,
    finished_at INTEGER
);
CREATE UNIQUE INDEX jobs_by_idempotency ON jobs (company, idempotency_key)
    WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (finished_at);

CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    lane INTEGER NOT NULL,
    desk INTEGER NOT NULL,
    grp INTEGER,
    label TEXT,
    agent TEXT,
    memo TEXT, -- names its question, so that a later run can reuse the answer
    -- Waiting: held (in an open window), ready, delayed (until due_at) or parked (its submitter has
    -- gone). Then running; then done, failed, cancelled or expired.
    state TEXT NOT NULL,
    priority INTEGER NOT NULL,
    place INTEGER NOT NULL, -- its order of arrival, or that of the task it superseded
    tokens INTEGER NOT NULL,
    characters INTEGER NOT NULL,
    allowance INTEGER,
    bounded INTEGER NOT NULL,
    batch_limit INTEGER,
    attempts INTEGER NOT NULL DEFAULT 0,
    stalls INTEGER NOT NULL DEFAULT 0, -- how often building its prompt never came to an end
    throttled_since INTEGER,
    due_at INTEGER NOT NULL, -- when it became ready, or will
    expires_at INTEGER,
    sent_at INTEGER,
    finished_at INTEGER,
    request INTEGER, -- only this request may record an outcome
    batch_size INTEGER,
    bill BLOB, -- its share of the requests it was in
    hearing TEXT, -- its answers so far, while it is being audited
    error_code TEXT,
    note TEXT, -- why it failed, or why its last attempt did
    answer TEXT
);
CREATE INDEX ready_by_desk ON tasks (desk, priority DESC, place) WHERE state = 'ready';
CREATE INDEX ready_by_lane ON tasks (lane, priority DESC, place) WHERE state = 'ready';
CREATE INDEX held ON tasks (grp, lane) WHERE state = 'held';
CREATE INDEX delayed ON tasks (due_at) WHERE state = 'delayed';
CREATE INDEX expiring ON tasks (expires_at) WHERE expires_at IS NOT NULL AND request IS NULL;
CREATE INDEX audited ON tasks (lane) WHERE hearing IS NOT NULL;
CREATE INDEX by_group ON tasks (grp, finished_at) WHERE grp IS NOT NULL;
CREATE INDEX by_agent ON tasks (grp, agent) WHERE agent IS NOT NULL AND finished_at IS NULL;
CREATE INDEX by_label ON tasks (label) WHERE label IS NOT NULL;
CREATE INDEX by_memo ON tasks (memo) WHERE memo IS NOT NULL AND state = 'done';

-- Apart from tasks, so that a change of state does not rewrite a prompt. Deleted when a task ends.
CREATE TABLE inputs (task INTEGER PRIMARY KEY, text TEXT NOT NULL);

-- Requests in flight.
CREATE TABLE requests (
    id INTEGER PRIMARY KEY,
    pool TEXT NOT NULL,
    process INTEGER NOT NULL,
    company TEXT NOT NULL,
    tokens REAL NOT NULL,
    habit TEXT, -- of a consolidated request
    reservation TEXT NOT NULL
);

-- What has been learnt of a model, or of a model under one set of instructions.
CREATE TABLE habits (
    key TEXT PRIMARY KEY,
    body TEXT NOT NULL,
    company TEXT NOT NULL, -- the last to use it, who is shown the warning
    warning TEXT,
    used_at INTEGER NOT NULL
);
CREATE INDEX habits_by_use ON habits (used_at);

CREATE TABLE ledger (
    company TEXT NOT NULL,
    day INTEGER NOT NULL,
    bill BLOB NOT NULL,
    PRIMARY KEY (company, day)
) WITHOUT ROWID;

CREATE TABLE state (
    company TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (company, key)
);

CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, event TEXT NOT NULL);

-- A scheduled task, by the file that defines it and its ID.
CREATE TABLE schedules (
    key TEXT PRIMARY KEY,
    timing TEXT NOT NULL,
    covered_to INTEGER NOT NULL, -- firings due up to this time have been seen to
    skipped INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- Each schedule's last firing, and earlier ones until their outcomes are filed.
CREATE TABLE firings (
    id INTEGER PRIMARY KEY,
    schedule TEXT NOT NULL,
    job TEXT NOT NULL UNIQUE, -- its key
    fired_at INTEGER NOT NULL,
    subject TEXT, -- the file that it is about
    output_file TEXT,
    outcome TEXT -- set once it has been written to output_file
);
CREATE INDEX firings_by_schedule ON firings (schedule, subject);

-- The last save of each watched file, so that the processes which see it fire once.
CREATE TABLE saves (
    schedule TEXT NOT NULL,
    path TEXT NOT NULL,
    content INTEGER NOT NULL,
    seen_at INTEGER NOT NULL,
    PRIMARY KEY (schedule, path)
) WITHOUT ROWID;
CREATE INDEX saves_by_time ON saves (seen_at);
