-- While `deleting` is set its files are being removed, and nothing may use it.
CREATE TABLE volumes (
    id         TEXT PRIMARY KEY,
    project_id TEXT NOT NULL REFERENCES projects (id),
    name       TEXT NOT NULL,
    size_mib   BIGINT NOT NULL,
    deleting   BIGINT NOT NULL DEFAULT 0,
    created_by TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (project_id, name)
);

-- Which sandboxes keep a volume from being deleted. `sandboxes.volumes` has the details.
CREATE TABLE volume_mounts (
    volume_id  TEXT NOT NULL REFERENCES volumes (id),
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    PRIMARY KEY (volume_id, sandbox_id)
);
CREATE INDEX volume_mounts_by_sandbox ON volume_mounts (sandbox_id);

ALTER TABLE sandboxes ADD COLUMN volumes TEXT NOT NULL DEFAULT '[]';
