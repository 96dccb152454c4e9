ALTER TABLE sandboxes ADD COLUMN network TEXT NOT NULL DEFAULT '{}';

-- The address that a sandbox's guest was given for each name. Apart from `sandboxes`, since it can
-- be large and only the gateway reads it.
CREATE TABLE name_maps (
    sandbox_id TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    names      TEXT NOT NULL
);

CREATE TABLE secrets (
    project_id TEXT NOT NULL REFERENCES projects (id) ON DELETE CASCADE,
    name       TEXT NOT NULL,
    -- Encrypted with the key in secrets.key.
    sealed     BYTEA NOT NULL,
    hosts      TEXT,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (project_id, name)
);

CREATE TABLE ports (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    port       BIGINT NOT NULL,
    public     BIGINT NOT NULL,
    -- The token is derived from this and the installation's key, so the database does not hold it.
    salt       TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, port)
);
