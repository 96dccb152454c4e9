-- The state that a rollback has left, while it is being saved: its VM, and the checkpoint to come.
ALTER TABLE sandboxes ADD COLUMN saving TEXT;
ALTER TABLE checkpoints ADD COLUMN saving BIGINT NOT NULL DEFAULT 0;

-- A rollback used to be undone if its server died before that state was saved. Requests may have
-- seen its generation, so that number is skipped.
UPDATE sandboxes SET generation = generation + 2,
    reason = 'a rollback was undone, since the state before it was not saved' WHERE switching = 1;
ALTER TABLE sandboxes DROP COLUMN switching;

-- The disk layer that a memory layer refers to.
ALTER TABLE objects ADD COLUMN disk TEXT REFERENCES objects (name);
CREATE INDEX objects_by_disk ON objects (disk) WHERE disk IS NOT NULL;
