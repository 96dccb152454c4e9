-- Written to suit both SQLite and PostgreSQL. Times are Unix milliseconds, and flags are 0 or 1.

CREATE TABLE projects (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    quotas     TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE checkpoints (
    id           TEXT PRIMARY KEY,
    -- Both are null for a template's. The sandbox may since have been deleted.
    project_id   TEXT REFERENCES projects (id),
    sandbox_id   TEXT,
    parent_id    TEXT,
    name         TEXT,
    cause        TEXT NOT NULL,
    has_memory   BIGINT NOT NULL,
    stored_bytes BIGINT NOT NULL,
    -- What a sandbox created from it inherits.
    template     TEXT NOT NULL,
    size         TEXT NOT NULL,
    defaults     TEXT NOT NULL,
    -- Users do not see it: it is a template's, or they deleted it.
    hidden       BIGINT NOT NULL,
    -- It goes as soon as no sandbox stands on it or started from it.
    expendable   BIGINT NOT NULL,
    created_at   BIGINT NOT NULL
);
CREATE INDEX checkpoints_by_project ON checkpoints (project_id, created_at, id);
CREATE INDEX checkpoints_by_sandbox ON checkpoints (sandbox_id);
CREATE INDEX checkpoints_by_parent ON checkpoints (parent_id);
CREATE INDEX checkpoints_expendable ON checkpoints (id) WHERE expendable = 1;
CREATE UNIQUE INDEX checkpoints_by_name ON checkpoints (name, sandbox_id) WHERE hidden = 0;

CREATE TABLE templates (
    name          TEXT PRIMARY KEY,
    checkpoint_id TEXT NOT NULL REFERENCES checkpoints (id)
);

-- A template's disk, booted at one size with one VMM, kernel and agent.
CREATE TABLE boots (
    checkpoint_id TEXT PRIMARY KEY REFERENCES checkpoints (id),
    disk_id       TEXT NOT NULL,
    size          TEXT NOT NULL,
    fingerprint   TEXT NOT NULL,
    created_at    BIGINT NOT NULL,
    UNIQUE (disk_id, size, fingerprint)
);

CREATE TABLE sandboxes (
    id                 TEXT PRIMARY KEY,
    project_id         TEXT NOT NULL REFERENCES projects (id),
    name               TEXT,
    template           TEXT NOT NULL,
    metadata           TEXT NOT NULL,
    defaults           TEXT NOT NULL,
    schedule           TEXT NOT NULL,
    timeout_set_at     BIGINT NOT NULL,
    -- The create or fork that made it, and the checkpoint that it started from.
    operation_id       TEXT NOT NULL,
    origin_id          TEXT NOT NULL REFERENCES checkpoints (id),
    created_at         BIGINT NOT NULL,

    state              TEXT NOT NULL,
    reason             TEXT,
    since              BIGINT NOT NULL,
    generation         BIGINT NOT NULL,
    size               TEXT NOT NULL,
    checkpoint_id      TEXT NOT NULL REFERENCES checkpoints (id),
    kept_checkpoint_id TEXT,
    vm_id              TEXT,
    switching          BIGINT NOT NULL,
    node               TEXT NOT NULL,
    vmm                TEXT NOT NULL,

    -- Derived from the columns above, for queries.
    expires_at         BIGINT,
    reserved_mib       BIGINT NOT NULL,
    UNIQUE (project_id, name)
);
CREATE INDEX sandboxes_by_age ON sandboxes (project_id, created_at, id);
CREATE INDEX sandboxes_by_origin ON sandboxes (origin_id);
CREATE INDEX sandboxes_by_checkpoint ON sandboxes (checkpoint_id);
CREATE INDEX sandboxes_by_operation ON sandboxes (operation_id);
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at) WHERE state = 'paused';
CREATE INDEX sandboxes_reserving ON sandboxes (project_id, reserved_mib) WHERE reserved_mib > 0;

-- Sandboxes' metadata again, to filter by. It stays for as long as their usage does.
CREATE TABLE labels (
    sandbox_id TEXT NOT NULL,
    key        TEXT NOT NULL,
    value      TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, key)
);

CREATE TABLE keys (
    id         TEXT PRIMARY KEY,
    project_id TEXT NOT NULL REFERENCES projects (id) ON DELETE CASCADE,
    sandbox_id TEXT REFERENCES sandboxes (id) ON DELETE CASCADE,
    name       TEXT,
    sha256     TEXT NOT NULL UNIQUE,
    admin      BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);
CREATE INDEX keys_by_project ON keys (project_id);
CREATE INDEX keys_by_sandbox ON keys (sandbox_id);

CREATE TABLE operations (
    id         TEXT PRIMARY KEY,
    project_id TEXT NOT NULL REFERENCES projects (id) ON DELETE CASCADE,
    sandbox_id TEXT NOT NULL,
    kind       TEXT NOT NULL,
    state      TEXT NOT NULL,
    -- A delete that takes the sandbox's explicit checkpoints too.
    purge      BIGINT NOT NULL,
    result     TEXT,
    error      TEXT,
    created_at BIGINT NOT NULL
);
CREATE INDEX operations_by_age ON operations (created_at);

CREATE TABLE usage (
    project_id     TEXT NOT NULL REFERENCES projects (id) ON DELETE CASCADE,
    period_start   BIGINT NOT NULL,
    sandbox_id     TEXT NOT NULL,
    running_ms     BIGINT NOT NULL DEFAULT 0,
    cpu_ms         BIGINT NOT NULL DEFAULT 0,
    memory_mib_ms  BIGINT NOT NULL DEFAULT 0,
    storage_kib_s  BIGINT NOT NULL DEFAULT 0,
    egress_bytes   BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (project_id, period_start, sandbox_id)
);
CREATE INDEX usage_by_sandbox ON usage (sandbox_id);

CREATE TABLE idempotency (
    key_id         TEXT NOT NULL,
    name_sha256    TEXT NOT NULL,
    request_sha256 TEXT NOT NULL,
    -- Null until the first request has been answered.
    reply          BYTEA,
    created_at     BIGINT NOT NULL,
    PRIMARY KEY (key_id, name_sha256)
);
CREATE INDEX idempotency_by_age ON idempotency (created_at);
