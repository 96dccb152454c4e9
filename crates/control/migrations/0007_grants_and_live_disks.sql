-- Each key that has been given tokens for a sandbox: E2B's, or its ports'. They are derived from
-- the salt, so they end with the row.
CREATE TABLE grants (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    key_id     TEXT REFERENCES keys (id) ON DELETE CASCADE,
    salt       TEXT NOT NULL,
    -- In place of a key, for tokens from before this table: any key that was made by then may have
    -- had them, so they end with the first of those.
    keys_until BIGINT,
    UNIQUE (sandbox_id, key_id)
);
CREATE INDEX grants_by_key ON grants (key_id);
INSERT INTO grants (sandbox_id, salt, keys_until)
SELECT s.id, '', (SELECT COALESCE(MAX(created_at), 0) FROM keys WHERE project_id = s.project_id)
FROM sandboxes s WHERE EXISTS (SELECT 1 FROM ports WHERE sandbox_id = s.id);

-- A key that is deleted along with another.
CREATE TABLE sessions (
    key_id    TEXT PRIMARY KEY REFERENCES keys (id) ON DELETE CASCADE,
    origin_id TEXT NOT NULL
);
CREATE INDEX sessions_by_origin ON sessions (origin_id);

-- What a running sandbox's disk takes, in a project that has a storage quota. A row counts only for
-- as long as its VM is the sandbox's.
CREATE TABLE live_disks (
    sandbox_id    TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    vm_id         TEXT NOT NULL,
    checkpoint_id TEXT NOT NULL,
    written_bytes BIGINT NOT NULL,
    kept_bytes    BIGINT NOT NULL
);

-- The size of that disk uncompressed, as it is whenever the sandbox runs: at first, and lately.
CREATE TABLE expanded_disks (
    sandbox_id  TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    first_bytes BIGINT NOT NULL,
    bytes       BIGINT NOT NULL
);

-- The project whose create a template was booted for.
CREATE TABLE boot_owners (
    checkpoint_id TEXT PRIMARY KEY REFERENCES boots (checkpoint_id) ON DELETE CASCADE,
    project_id    TEXT NOT NULL REFERENCES projects (id) ON DELETE CASCADE
);

-- The generation that a delete demanded, for whoever finishes it after a crash.
CREATE TABLE delete_conditions (
    operation_id TEXT PRIMARY KEY REFERENCES operations (id) ON DELETE CASCADE,
    generation   BIGINT NOT NULL
);
