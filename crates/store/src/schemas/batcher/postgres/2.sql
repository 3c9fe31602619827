-- Format version 2.
-- Requests, bills and specs have new fields, which an older program would ignore or misread.

-- A call's answer depends on more than its last message, so `dedupe` must not find it by that.
UPDATE tasks SET memo = NULL WHERE memo IS NOT NULL AND job IN (
    SELECT jobs.id FROM jobs JOIN specs ON specs.hash = jobs.spec WHERE specs.body LIKE '%"call":{"text":%'
);
