-- The Host that a port's server is sent: `local`, `keep` or a name. A port with no row has `keep`.
-- A new column in `ports` would break the prepared statements of replicas that are not upgraded yet.
CREATE TABLE port_host_headers (
    sandbox_id  TEXT NOT NULL,
    port        BIGINT NOT NULL,
    host_header TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, port),
    FOREIGN KEY (sandbox_id, port) REFERENCES ports (sandbox_id, port) ON DELETE CASCADE
);
