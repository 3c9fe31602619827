-- Format version 2. Times are epoch milliseconds on the queue's clock, except those of schedules.
-- Each table that changes is made anew and filled from the old one. Those that stay as they are in
-- 1.sql are: groups, specs, ledger, state, schedules, firings and saves.

ALTER TABLE jobs RENAME TO old_jobs;
ALTER TABLE tasks RENAME TO old_tasks;
ALTER TABLE requests RENAME TO old_requests;

CREATE TABLE peers (
    id INTEGER PRIMARY KEY,
    seen_at INTEGER NOT NULL,
    skew INTEGER NOT NULL, -- how far the queue's clock was then ahead of the wall's
    liveness TEXT NOT NULL -- live, silent (its lease ran out) or dead
);
-- A process of format 1 can record nothing from here on, so its lease ends now.
INSERT INTO peers SELECT id, seen_at - 11000 * (state = 'live'), 0, state FROM processes;

-- The tasks of one company's account that the same processes may send.
CREATE TABLE sender_queues (
    id INTEGER PRIMARY KEY,
    account INTEGER NOT NULL,
    route TEXT NOT NULL,
    owner INTEGER NOT NULL,  -- the only process that may send, or 0 for any on the route
    sender INTEGER NOT NULL, -- a process that is known to be able to
    UNIQUE (account, route, owner)
);
INSERT INTO sender_queues SELECT id, share, route, owner, keeper FROM desks;

-- A lane holds tasks that may share a request. A job without a group is a lane of its own, with no
-- row here: its ID, negated.
ALTER TABLE lanes RENAME COLUMN grp TO group_id;
ALTER TABLE lanes RENAME COLUMN desk TO sender_queue;

-- One submission. Its tasks have consecutive IDs.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    company TEXT NOT NULL,
    group_name TEXT,
    spec TEXT, -- these three are null for a scheduled action
    account INTEGER,
    lane INTEGER,
    priority INTEGER NOT NULL,
    ownership TEXT NOT NULL, -- shared, attended or private
    submitter INTEGER NOT NULL,
    parked INTEGER NOT NULL DEFAULT false,
    parked_at INTEGER, -- also while only some of its tasks are parked
    first_task INTEGER NOT NULL,
    total INTEGER NOT NULL,
    pending INTEGER NOT NULL,
    idempotency_key TEXT,
    fingerprint TEXT,
    submitted_at INTEGER NOT NULL,
    finished_at INTEGER,
    counts TEXT, -- of its finished tasks, if it is large
    prognosis TEXT,
    stopped TEXT, -- the error that its unsent tasks fail with
    assurance TEXT, -- its guarantee
    cap TEXT, -- what it may spend, and has
    has_followers INTEGER NOT NULL DEFAULT false,
    question TEXT -- what its tasks' memos are made from, if their prompts are yet to be rendered
);
-- Format 1 did not note when a job was parked: no sooner than ten minutes after it last moved.
INSERT INTO jobs
SELECT job.id, key, company, group_name,
    CASE WHEN first.desk != 0 THEN spec END,
    (SELECT shares.id FROM specs, shares WHERE hash = spec AND shares.company = job.company
        AND shares.pool = CASE WHEN json_valid(body) THEN body ->> 'pool' END
     UNION ALL SELECT share FROM desks WHERE desks.id = first.desk),
    CASE WHEN first.desk != 0 THEN first.lane END,
    job.priority, trim(keeping, '"'), submitter, parked AND job.finished_at IS NULL,
    CASE WHEN parked AND job.finished_at IS NULL THEN 600000 + (
        SELECT max(max(due_at, coalesce(finished_at, 0))) FROM old_tasks
        WHERE id BETWEEN first_task AND first_task + total - 1) END,
    first_task, total, pending, idempotency_key, fingerprint, submitted_at, job.finished_at, NULL,
    CASE WHEN pending < total THEN '{"has_answer":true}' END, NULL, NULL, NULL, false, NULL
FROM old_jobs AS job LEFT JOIN old_tasks AS first ON first.id = first_task;
DELETE FROM specs WHERE hash NOT IN (SELECT spec FROM jobs WHERE spec IS NOT NULL);
DELETE FROM lanes WHERE id NOT IN (SELECT lane FROM jobs WHERE lane IS NOT NULL);

-- A process that has resumed a job keeps it from being parked, as its submitter does.
CREATE TABLE adopters (
    job INTEGER NOT NULL,
    process INTEGER NOT NULL,
    PRIMARY KEY (job, process)
) WITHOUT ROWID;

-- What each company's state takes, counted so that its limit needs no scan.
CREATE TABLE state_sizes (company TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO state_sizes
SELECT company, sum(octet_length(key) + octet_length(value)) FROM state GROUP BY company;

-- How a job's inputs become prompts, unless they are prompts. Apart, since a template can be long.
CREATE TABLE sources (job INTEGER PRIMARY KEY, body TEXT NOT NULL);
INSERT INTO sources SELECT id, form FROM old_jobs WHERE form != '"prompts"' AND finished_at IS NULL;

-- Inputs are apart from tasks, so that a change of state does not rewrite a prompt. `rendered` is
-- what a template last made of one, kept if an audit may have to ask the same again.
ALTER TABLE inputs ADD COLUMN rendered TEXT;

CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    lane INTEGER, -- these two are null for a scheduled action
    sender_queue INTEGER,
    group_id INTEGER,
    label TEXT,
    agent TEXT,
    memo TEXT, -- names its question, so that a later job can reuse the answer
    priority INTEGER NOT NULL,
    place INTEGER NOT NULL, -- its order of arrival, or that of the task it superseded or follows
    -- held, ready, delayed, parked, withheld or following; running or acting; done, failed,
    -- cancelled, expired or skipped
    state TEXT NOT NULL,
    request INTEGER,
    finished_at INTEGER,
    error_code TEXT,
    note TEXT, -- why it failed, or why its last attempt did
    tokens INTEGER NOT NULL,
    characters INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    batch_limit INTEGER,
    allowance INTEGER,
    bounded INTEGER NOT NULL,
    troubles TEXT,
    crashes INTEGER NOT NULL,
    due_at INTEGER NOT NULL,
    expires_at INTEGER,
    sent_at INTEGER,
    batch_size INTEGER,
    bill BLOB,
    audit TEXT, -- its answers so far, while it is being asked again alone
    checked TEXT, -- what that found
    answer TEXT
);
INSERT INTO tasks
SELECT id, job, CASE WHEN desk != 0 THEN lane END, nullif(desk, 0), grp, label, agent, memo,
    priority, place, CASE WHEN desk = 0 AND state = 'running' THEN 'acting' ELSE state END,
    request, finished_at, error_code, note, tokens, characters, attempts, batch_limit, allowance,
    bounded, NULL, stalls, due_at, expires_at, sent_at, batch_size, bill, hearing, NULL, answer
FROM old_tasks;
DELETE FROM groups WHERE id NOT IN (SELECT group_id FROM tasks WHERE group_id IS NOT NULL);

-- A company's standing in a pool.
CREATE TABLE company_accounts (
    id INTEGER PRIMARY KEY,
    pool TEXT NOT NULL,
    company TEXT NOT NULL,
    service REAL NOT NULL DEFAULT 0,
    turns TEXT NOT NULL DEFAULT '{}',
    busy INTEGER NOT NULL DEFAULT 0, -- may have ready tasks; cleared when found to have none
    unfinished INTEGER NOT NULL DEFAULT 0, -- tasks, counted so that limits need no scan
    UNIQUE (company, pool)
);
INSERT INTO company_accounts
SELECT id, pool, company, service, turns, busy, coalesce(unfinished, 0) FROM shares
LEFT JOIN (SELECT account, sum(pending) AS unfinished FROM jobs GROUP BY 1) ON account = id;

-- One account at a provider: a URL, a model and a key, hashed.
CREATE TABLE provider_pools (
    key TEXT PRIMARY KEY,
    credits TEXT NOT NULL DEFAULT '{}',
    health TEXT NOT NULL DEFAULT '{}',
    clock REAL NOT NULL DEFAULT 0,
    unfinished INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
INSERT INTO provider_pools
SELECT key, credits, '{}', clock,
    (SELECT coalesce(sum(unfinished), 0) FROM company_accounts WHERE pool = key)
FROM pools;

-- Requests in flight. `body` holds all that is needed to settle one.
CREATE TABLE requests (
    id INTEGER PRIMARY KEY,
    process INTEGER NOT NULL,
    pool TEXT NOT NULL,
    company TEXT NOT NULL,
    tokens REAL NOT NULL,
    usd REAL NOT NULL, -- the most that it can cost, if its job has a cap
    profile TEXT, -- of a consolidated request
    suspect INTEGER NOT NULL,
    job INTEGER NOT NULL, -- of its first task
    phase TEXT NOT NULL, -- rendering, awaiting_slot, sent or probe
    rendering_since INTEGER,
    body TEXT NOT NULL
);
INSERT INTO requests
SELECT id, process, pool, company, tokens, 0, habit, false, 0, 'sent', NULL,
    CASE WHEN json_valid(reservation) THEN json_set(reservation,
        '$.account', reservation -> 'share', '$.input_usd', reservation -> 'usd',
        '$.provider', reservation -> '$.event.provider', '$.group', reservation -> '$.event.group',
        '$.capacity', reservation -> '$.event.capacity') ELSE reservation END
FROM old_requests;

-- What has been learnt of a model, or of a model under one set of instructions.
ALTER TABLE habits RENAME TO model_profiles;

-- Events for the monitor. Each process numbers its own, under a name that it makes up when it
-- starts. So no event's ID comes again, not even after the store is restored from a backup.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    number INTEGER NOT NULL,
    at INTEGER NOT NULL,
    body TEXT NOT NULL
);
INSERT INTO events
SELECT id, source, id, coalesce(CASE WHEN json_valid(event) THEN event ->> 'at' END, 0), event
FROM outbox, meta;

-- To look for the first ready task of each in one statement.
CREATE TABLE priorities (priority INTEGER PRIMARY KEY);
INSERT INTO priorities VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9), (10);

DROP TABLE old_jobs;
DROP TABLE old_tasks;
DROP TABLE old_requests;
DROP TABLE desks;
DROP TABLE shares;
DROP TABLE pools;
DROP TABLE outbox;
DROP TABLE processes;
DROP TABLE meta;

CREATE INDEX accounts_in_line ON company_accounts (pool, service) WHERE busy;
CREATE UNIQUE INDEX jobs_by_idempotency ON jobs (company, idempotency_key)
    WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (finished_at);
CREATE INDEX jobs_by_spec ON jobs (spec, lane);
CREATE INDEX parked_jobs ON jobs (parked_at) WHERE parked_at IS NOT NULL;
CREATE INDEX ready_by_sender ON tasks (sender_queue, priority, place, lane) WHERE state = 'ready';
CREATE INDEX ready_by_lane ON tasks (lane, priority DESC, place) WHERE state = 'ready';
CREATE INDEX held ON tasks (group_id, lane) WHERE state = 'held';
CREATE INDEX delayed ON tasks (due_at) WHERE state = 'delayed';
CREATE INDEX expiring ON tasks (expires_at) WHERE expires_at IS NOT NULL AND request IS NULL;
CREATE INDEX audited ON tasks (lane) WHERE audit IS NOT NULL;
CREATE INDEX by_group ON tasks (group_id) WHERE group_id IS NOT NULL;
CREATE INDEX by_group_and_end ON tasks (group_id, finished_at) WHERE group_id IS NOT NULL;
CREATE INDEX by_agent ON tasks (group_id, agent, finished_at)
    WHERE agent IS NOT NULL AND finished_at IS NULL;
CREATE INDEX by_label ON tasks (label) WHERE label IS NOT NULL;
-- Of unfinished tasks too: a whole job's entries at once cost far less than a few with each batch.
CREATE INDEX by_memo ON tasks (memo) WHERE memo IS NOT NULL;
CREATE INDEX followers ON tasks (place) WHERE state = 'following';

-- Format 1 reads its version only when it starts. These two are the first that it writes to, when
-- it renews its lease and when it takes a job, so a process that is still running is told why not.
CREATE VIEW processes (id, seen_at, state) AS SELECT 0, 0, '';
CREATE TRIGGER format_1_renews INSTEAD OF INSERT ON processes BEGIN
    SELECT RAISE(ABORT, 'a newer llm-batcher has upgraded it, and it is not damaged; upgrade and restart this program');
END;
CREATE VIEW meta (source, unfinished) AS SELECT '', 0;
CREATE TRIGGER format_1_submits INSTEAD OF UPDATE ON meta BEGIN
    SELECT RAISE(ABORT, 'a newer llm-batcher has upgraded it, and it is not damaged; upgrade and restart this program');
END;
