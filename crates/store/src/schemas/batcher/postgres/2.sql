-- Format version 2.
-- Requests, bills and specs have new fields, which an older program would ignore or misread.

-- A call's answer depends on more than its last message, so `dedupe` must not find it by that.
UPDATE tasks SET memo = NULL WHERE memo IS NOT NULL AND job IN (
    SELECT jobs.id FROM jobs JOIN specs ON specs.hash = jobs.spec WHERE specs.body LIKE '%"call":{"text":%'
);

-- A task's failure was one sentence, and becomes a record whose parts join to the same sentence. The forms were
-- `[the job was stopped, as WHY: ]provider CAUSE (DETAIL[: QUOTE]); REMEDY` and `CAUSE[: QUOTE]`. Anything else
-- is kept whole as a quote, which only the task's owner is shown.
ALTER TABLE tasks RENAME COLUMN note TO failure;
WITH whole AS (
    SELECT id, coalesce(error_code, 'provider_error') AS code, failure AS text,
        CASE WHEN failure LIKE 'the job was stopped, as %: %' THEN strpos(failure, ': ') ELSE -1 END AS stop
    FROM tasks WHERE failure IS NOT NULL
), unstopped AS (
    SELECT id, code, CASE WHEN stop > 0 THEN substr(text, 25, stop - 25) ELSE '' END AS stopped_as,
        substr(text, stop + 2) AS text
    FROM whole
), marked AS (
    SELECT *, strpos(text || ': ', ': ') AS colon, strpos(text || '  (', ' (') AS bracket,
        -- The last `); `, found by trimming all that is no marker from a copy of equal length.
        length(rtrim(replace(text, '); ', chr(1) || '; '), replace(text, '); ', '; ') || ';')) AS closing
    FROM unstopped
), sorted AS (
    SELECT *, CASE
        WHEN text LIKE 'provider `%' AND bracket < colon AND closing > bracket THEN 'provider'
        WHEN (bracket < colon AND code != 'rate_limited') OR code = 'not_submitted' THEN 'whole'
        ELSE 'plain' END AS form
    FROM marked
), parts AS (
    SELECT id, code, stopped_as,
        CASE form WHEN 'provider' THEN substr(text, 1, bracket - 1) WHEN 'plain' THEN substr(text, 1, colon - 1)
            ELSE '' END AS cause,
        CASE form WHEN 'provider' THEN substr(text, bracket + 2, least(colon, closing) - bracket - 2)
            ELSE '' END AS detail,
        CASE form WHEN 'provider' THEN substr(text, colon + 2, greatest(closing - colon - 2, 0))
            WHEN 'plain' THEN substr(text, colon + 2) ELSE text END AS quote,
        CASE form WHEN 'provider' THEN substr(text, closing + 3) ELSE '' END AS remedy
    FROM sorted
)
UPDATE tasks SET failure = json_build_object(
    'code', code, 'stopped_as', stopped_as, 'cause', cause, 'detail', detail, 'quote', quote, 'remedy', remedy,
    'status', CASE WHEN detail LIKE 'HTTP ___' THEN CAST(substr(detail, 6) AS INTEGER) END,
    'is_rejection', cause LIKE '%rejected the request'
)::text FROM parts WHERE parts.id = tasks.id;
ALTER TABLE tasks DROP COLUMN error_code;

-- A warning becomes a record too. Each is written again when its instructions are next used.
UPDATE model_profiles SET warning = NULL;

ALTER TABLE tasks RENAME COLUMN memo TO cache_key;
ALTER TABLE jobs RENAME COLUMN prognosis TO health;
ALTER TABLE jobs RENAME COLUMN assurance TO guarantee_test;
