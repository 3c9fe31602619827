-- Format version 6.
-- A task records who answered it.

-- NULL for the job's own model, 1 for the classifier, and from 2 on for the job's `cheaper` providers.
ALTER TABLE tasks ADD COLUMN answerer INTEGER;
-- 1 if its withheld answer has passed another job's test.
ALTER TABLE tasks ADD COLUMN proven INTEGER;

-- A test that was under way starts again, and keeps its withheld answers.
DELETE FROM selectors;
