-- The control replica that is seeing each through.
ALTER TABLE operations ADD COLUMN replica TEXT NOT NULL DEFAULT '';
ALTER TABLE idempotency ADD COLUMN replica TEXT NOT NULL DEFAULT '';
CREATE INDEX operations_unfinished ON operations (id) WHERE state IN ('pending', 'running');
CREATE INDEX operations_failed ON operations (id) WHERE state = 'failed';

ALTER TABLE sandboxes ADD COLUMN revision BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sandboxes ADD COLUMN displaced BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sandboxes ADD COLUMN rewound BIGINT NOT NULL DEFAULT 0;
CREATE INDEX sandboxes_by_node ON sandboxes (node, reserved_mib) WHERE reserved_mib > 0;
CREATE INDEX sandboxes_displaced ON sandboxes (id) WHERE displaced = 1;

-- With memory, what a node must have in order to load it.
ALTER TABLE checkpoints ADD COLUMN series TEXT;
-- Both are null on one machine. The holder is the node with the only copy, until it is replicated.
ALTER TABLE checkpoints ADD COLUMN replicated BIGINT;
ALTER TABLE checkpoints ADD COLUMN holder TEXT;
CREATE INDEX checkpoints_by_holder ON checkpoints (holder, created_at) WHERE holder IS NOT NULL;

-- What an API must remember between two requests.
CREATE TABLE notes (
    project_id TEXT NOT NULL REFERENCES projects (id) ON DELETE CASCADE,
    name       TEXT NOT NULL,
    note       TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (project_id, name)
);

-- The rest are empty on one machine.

-- The installation's keys, encrypted with the cluster key. It has one row.
CREATE TABLE installation (
    id     BIGINT PRIMARY KEY,
    sealed BYTEA NOT NULL
);

-- Liveness is judged by whether `beats` rises, so no two clocks need agree.
CREATE TABLE replicas (
    id    TEXT PRIMARY KEY,
    beats BIGINT NOT NULL
);

CREATE TABLE nodes (
    name       TEXT PRIMARY KEY,
    pass       TEXT NOT NULL,
    address    TEXT NOT NULL,
    report     TEXT NOT NULL,
    membership TEXT NOT NULL,
    -- An operator has asked for it to be drained.
    cordoned   BIGINT NOT NULL,
    lease_ms   BIGINT NOT NULL,
    beats      BIGINT NOT NULL,
    seen_at    BIGINT NOT NULL
);

-- The catalogue of the object store: each manifest and layer, with the layer that it lies on.
CREATE TABLE objects (
    name          TEXT PRIMARY KEY,
    parent        TEXT REFERENCES objects (name),
    checkpoint_id TEXT NOT NULL,
    key           TEXT NOT NULL,
    bytes         BIGINT NOT NULL,
    -- Its checkpoint is gone, so it goes as soon as nothing lies on it.
    dead          BIGINT NOT NULL
);
CREATE INDEX objects_by_parent ON objects (parent);
CREATE INDEX objects_by_checkpoint ON objects (checkpoint_id);
CREATE INDEX objects_dead ON objects (name) WHERE dead = 1;

-- Keys that may be in the object store and that nothing refers to: not yet, or no longer.
CREATE TABLE loose_objects (
    key      TEXT PRIMARY KEY,
    arriving BIGINT NOT NULL,
    since    BIGINT NOT NULL
);
CREATE INDEX loose_objects_by_age ON loose_objects (arriving, since);

CREATE TABLE uploads (
    project_id TEXT NOT NULL,
    id         TEXT NOT NULL,
    key        TEXT NOT NULL,
    bytes      BIGINT NOT NULL,
    used_at    BIGINT NOT NULL,
    PRIMARY KEY (project_id, id)
);

CREATE TABLE build_logs (
    operation_id TEXT PRIMARY KEY REFERENCES operations (id) ON DELETE CASCADE,
    log          TEXT,
    cancelled    BIGINT NOT NULL
);
