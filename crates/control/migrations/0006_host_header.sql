-- `local`, `keep` or a name. A port that is exposed already goes on getting its URL's host.
ALTER TABLE ports ADD COLUMN host_header TEXT NOT NULL DEFAULT 'keep';
