-- Format version 3.
-- One selector takes the place of the audit's trial and the guarantee's test.

-- It is apart from its job, which is read far more often.
CREATE TABLE selectors (job bigint PRIMARY KEY, body text NOT NULL);

-- A test that was under way starts again, and keeps its withheld answers.
ALTER TABLE jobs RENAME COLUMN guarantee_test TO selection;
UPDATE jobs SET selection = json_build_object(
    'goal', json_build_object('share', selection::json #> '{guarantee,target}', 'is_guarantee', true),
    'stage', selection::json #> '{guarantee,stage}', 'size', selection::json #> '{guarantee,size}',
    'cost', selection::json -> 'cost', 'at_stake', selection::json -> 'at_stake'
)::text WHERE selection LIKE '{"guarantee":%}';

-- The checks that halved a batch size become the evidence against sizes above the limit.
WITH halved AS (
    SELECT key, substring(body FROM '"audit":\{"standing":"[a-z_]+","limit":([0-9]+)')::bigint AS size,
        substring(body FROM '"evidence":\[([0-9]+),') AS checked,
        substring(body FROM '"evidence":\[[0-9]+,([0-9]+)\]') AS changed
    FROM model_profiles
)
UPDATE model_profiles SET warning = NULL, body = format(
    '{"evidence":{"by_size":{"%s":{"checked":%s,"changed":%s}}},%s',
    CASE WHEN size < 2 THEN 2 WHEN size < 5 THEN 5 WHEN size < 10 THEN 10 ELSE 20 END, checked, changed, substr(body, 2)
) FROM halved WHERE halved.key = model_profiles.key AND size < 20;

UPDATE requests SET body = replace(body, '"purpose":"trial"', '"purpose":"answer"');
UPDATE deferred_requests SET body = replace(body, '"purpose":"trial"', '"purpose":"answer"');
