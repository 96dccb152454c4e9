-- The gateway's latest decisions for each sandbox. A gap in `seq` stands for those that were dropped.
CREATE TABLE decisions (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    seq        BIGINT NOT NULL,
    decision   TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, seq)
);

-- A row only tells of a request. The request itself waits in its node's memory.
CREATE TABLE approvals (
    id         TEXT PRIMARY KEY,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    held       TEXT NOT NULL,
    state      TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX approvals_by_sandbox ON approvals (sandbox_id);
CREATE INDEX approvals_pending ON approvals (created_at, id) WHERE state = 'pending';
