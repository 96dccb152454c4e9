-- A version never changes, and lasts for as long as a name points to it.
CREATE TABLE template_versions (
    id            TEXT PRIMARY KEY,
    -- Null for the base template, which every project has.
    project_id    TEXT REFERENCES projects (id),
    checkpoint_id TEXT NOT NULL REFERENCES checkpoints (id),
    -- Its config, size and start command.
    spec          TEXT NOT NULL,
    -- With the checkpoints that it was built on.
    total_bytes   BIGINT NOT NULL,
    created_at    BIGINT NOT NULL
);
CREATE INDEX template_versions_by_checkpoint ON template_versions (checkpoint_id);

CREATE TABLE template_names (
    project_id TEXT REFERENCES projects (id),
    name       TEXT NOT NULL,
    version_id TEXT NOT NULL REFERENCES template_versions (id),
    UNIQUE (project_id, name)
);
CREATE INDEX template_names_by_version ON template_names (version_id);

-- The cache of finished steps.
CREATE TABLE build_steps (
    project_id    TEXT NOT NULL REFERENCES projects (id),
    key           TEXT NOT NULL,
    checkpoint_id TEXT NOT NULL UNIQUE REFERENCES checkpoints (id),
    total_bytes   BIGINT NOT NULL,
    used_at       BIGINT NOT NULL,
    PRIMARY KEY (project_id, key)
);

INSERT INTO template_versions (id, checkpoint_id, spec, total_bytes, created_at)
SELECT 'tp' || substr(c.id, 3), c.id, '{"config":{"user":"user"}}', c.stored_bytes, c.created_at
FROM templates t JOIN checkpoints c ON c.id = t.checkpoint_id;
INSERT INTO template_names (name, version_id)
SELECT name, 'tp' || substr(checkpoint_id, 3) FROM templates;
DROP TABLE templates;

ALTER TABLE boots RENAME COLUMN disk_id TO version_id;
UPDATE boots SET version_id = 'tp' || substr(version_id, 3);
