-- Format version 5.
-- One selector takes the place of the audit's trial and the guarantee's test.

-- It is apart from its job, which is read far more often.
CREATE TABLE selectors (job INTEGER PRIMARY KEY, body TEXT NOT NULL);

-- A test that was under way starts again, and keeps its withheld answers.
ALTER TABLE jobs RENAME COLUMN guarantee_test TO selection;
UPDATE jobs SET selection = json_object(
    'goal', json_object('share', selection -> '$.guarantee.target', 'is_guarantee', json('true')),
    'stage', selection -> '$.guarantee.stage', 'size', selection -> '$.guarantee.size',
    'cost', selection -> '$.cost', 'at_stake', selection -> '$.at_stake'
) WHERE json_valid(selection);

-- The checks that halved a batch size become the evidence against sizes above the limit.
UPDATE model_profiles SET warning = NULL, body = json_set(body, '$.evidence', json_object('by_size', json_object(
    CASE WHEN body ->> '$.audit.limit' < 2 THEN '2' WHEN body ->> '$.audit.limit' < 5 THEN '5'
        WHEN body ->> '$.audit.limit' < 10 THEN '10' ELSE '20' END,
    json_object('checked', body -> '$.audit.evidence[0]', 'changed', body -> '$.audit.evidence[1]')
))) WHERE CASE WHEN json_valid(body) THEN body ->> '$.audit.limit' < 20 END;

UPDATE requests SET body = replace(body, '"purpose":"trial"', '"purpose":"answer"');
UPDATE deferred_requests SET body = replace(body, '"purpose":"trial"', '"purpose":"answer"');
