-- A step is stored once, however many histories have it, and goes with the last of them.
CREATE TABLE steps (
    id            TEXT PRIMARY KEY,
    -- Where it ran, which may since have been deleted, and that sandbox's generation then.
    sandbox_id    TEXT NOT NULL,
    generation    BIGINT NOT NULL,
    -- The newest step that was not undone when it began.
    parent_id     TEXT,
    -- The checkpoints with the files that it found and left. They may be gone.
    before_id     TEXT,
    after_id      TEXT,
    is_change     BIGINT NOT NULL,
    ended_at      BIGINT,
    -- The newest step's `n` when something last left the sandbox for this one.
    outside_until BIGINT NOT NULL,
    details       TEXT NOT NULL,
    output        TEXT NOT NULL
);
CREATE INDEX steps_by_before ON steps (before_id) WHERE is_change = 1;
CREATE INDEX steps_by_after ON steps (after_id) WHERE is_change = 1;
CREATE INDEX steps_running ON steps (sandbox_id) WHERE ended_at IS NULL;

CREATE TABLE history (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    n          BIGINT NOT NULL,
    step_id    TEXT NOT NULL REFERENCES steps (id) ON DELETE CASCADE,
    -- The generation that began by going back to before it. Null while it is not undone.
    undone_in  BIGINT,
    -- It is recent enough that its checkpoints are not thinned.
    kept       BIGINT NOT NULL,
    PRIMARY KEY (sandbox_id, n)
);
CREATE UNIQUE INDEX history_by_step ON history (step_id, sandbox_id);

ALTER TABLE checkpoints ADD COLUMN note TEXT;
-- The newest step that had begun, and was not undone, when it was taken.
ALTER TABLE checkpoints ADD COLUMN last_step_id TEXT;
