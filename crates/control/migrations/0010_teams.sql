ALTER TABLE keys ADD COLUMN role TEXT NOT NULL DEFAULT 'owner';

-- Each names a key, which may since have been deleted.
ALTER TABLE keys ADD COLUMN created_by TEXT;
ALTER TABLE sandboxes ADD COLUMN created_by TEXT;
ALTER TABLE checkpoints ADD COLUMN created_by TEXT;
ALTER TABLE template_names ADD COLUMN created_by TEXT;
ALTER TABLE operations ADD COLUMN created_by TEXT;

ALTER TABLE template_names ADD COLUMN shared BIGINT NOT NULL DEFAULT 0;
CREATE UNIQUE INDEX template_names_shared ON template_names (name) WHERE shared = 1;

-- An import, or one of E2B's snapshots, which is never pruned. Any earlier one may be either.
ALTER TABLE checkpoints ADD COLUMN lasting BIGINT NOT NULL DEFAULT 1;

-- What the sandbox's events last said of it: new, running, paused, crashed or failed.
ALTER TABLE sandboxes ADD COLUMN announced TEXT NOT NULL DEFAULT 'new';
UPDATE sandboxes SET announced =
    CASE state WHEN 'pausing' THEN 'running' WHEN 'starting' THEN 'paused' ELSE state END;

-- No foreign keys: an event outlasts its subject.
CREATE TABLE events (
    -- The order in which readers get them. In PostgreSQL it is null until after the commit.
    seq          BIGINT UNIQUE,
    -- The order of insertion, which only PostgreSQL fills in.
    arrival      BIGSERIAL,
    type         TEXT NOT NULL,
    created_at   BIGINT NOT NULL,
    project_id   TEXT,
    sandbox_id   TEXT,
    key_id       TEXT,
    data         TEXT NOT NULL,
    -- For the deletion of a sandbox, the name that it had.
    deleted_name TEXT,
    -- It is about an automatic checkpoint, and is kept only briefly.
    routine      BIGINT NOT NULL
);
CREATE INDEX events_unnumbered ON events (arrival) WHERE seq IS NULL;
CREATE INDEX events_by_project ON events (project_id, seq);
CREATE INDEX events_by_sandbox ON events (sandbox_id, seq);
CREATE INDEX events_by_deleted_name ON events (project_id, deleted_name) WHERE deleted_name IS NOT NULL;
CREATE INDEX events_by_age ON events (routine, created_at);

CREATE TABLE webhooks (
    id            TEXT PRIMARY KEY,
    -- Null for one that gets every event.
    project_id    TEXT REFERENCES projects (id) ON DELETE CASCADE,
    url           TEXT NOT NULL,
    types         TEXT NOT NULL,
    -- Its secret, encrypted with the key in secrets.key.
    sealed        BYTEA NOT NULL,
    -- Only one that was made through E2B's API has a name, and gets E2B's form of events.
    e2b_name      TEXT,
    enabled       BIGINT NOT NULL,
    delivered_seq BIGINT NOT NULL,
    failure       TEXT,
    failing_since BIGINT,
    retry_at      BIGINT NOT NULL DEFAULT 0,
    created_by    TEXT NOT NULL,
    created_at    BIGINT NOT NULL
);
CREATE INDEX webhooks_by_project ON webhooks (project_id);
