"""The store's tables. Each script takes a database one version further, so a new one runs them all."""

import sqlite3

_KERNELS = """
CREATE TABLE problems (
    id INTEGER PRIMARY KEY, task TEXT NOT NULL, task_hash TEXT NOT NULL, structure TEXT NOT NULL,
    hardware TEXT NOT NULL, precision TEXT NOT NULL, frozen_weights INTEGER NOT NULL,
    UNIQUE (task_hash, hardware, precision, frozen_weights)
);
CREATE INDEX problems_by_structure ON problems (structure, hardware);
CREATE TABLE candidates (
    problem INTEGER NOT NULL REFERENCES problems, id TEXT NOT NULL, record TEXT NOT NULL, source TEXT NOT NULL,
    PRIMARY KEY (problem, id)
);
CREATE TABLE measurements (
    problem INTEGER NOT NULL, candidate TEXT NOT NULL, run TEXT NOT NULL, stage TEXT NOT NULL,
    outcome TEXT NOT NULL, reason TEXT NOT NULL, time_us REAL, baseline_us REAL, at REAL NOT NULL,
    PRIMARY KEY (problem, candidate, run, stage),
    FOREIGN KEY (problem, candidate) REFERENCES candidates
);
"""

# `standings` holds the verdict that stands for each candidate, so that no look-up reads all the measurements. The
# latest stands, with three exceptions. Running out of memory says nothing about a kernel. A verdict from someone's
# file never replaces ours. And passing one case does not clear a kernel that failed when it met them all.
_TRANSFER = """
ALTER TABLE problems ADD outline TEXT NOT NULL DEFAULT '{}';
ALTER TABLE problems ADD skeleton TEXT NOT NULL DEFAULT '';
ALTER TABLE problems ADD scale REAL NOT NULL DEFAULT 0;
ALTER TABLE candidates ADD imported INTEGER NOT NULL DEFAULT 0;
ALTER TABLE measurements ADD imported INTEGER NOT NULL DEFAULT 0;
DROP INDEX problems_by_structure;
CREATE INDEX problems_by_structure ON problems (structure, hardware, scale);
CREATE INDEX problems_by_skeleton ON problems (skeleton, hardware, scale);
CREATE INDEX problems_anywhere ON problems (structure, skeleton, scale);
CREATE INDEX candidates_by_id ON candidates (id);

CREATE TABLE standings (
    problem INTEGER NOT NULL, candidate TEXT NOT NULL, first_run TEXT NOT NULL, stage TEXT NOT NULL,
    outcome TEXT NOT NULL, reason TEXT NOT NULL, time_us REAL, baseline_us REAL, at REAL NOT NULL,
    imported INTEGER NOT NULL, proven INTEGER NOT NULL, strikes INTEGER NOT NULL,
    PRIMARY KEY (problem, candidate),
    FOREIGN KEY (problem, candidate) REFERENCES candidates ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX winners ON standings (problem, imported, proven DESC, time_us) WHERE outcome = 'accepted' AND time_us > 0;
CREATE INDEX failures ON standings (problem, imported, at) WHERE outcome != 'accepted';
CREATE TRIGGER stand AFTER INSERT ON measurements WHEN new.outcome != 'memory' BEGIN
    DELETE FROM standings WHERE problem = new.problem AND candidate = new.candidate AND imported > new.imported;
    INSERT INTO standings VALUES (
        new.problem, new.candidate, new.run, new.stage, new.outcome, new.reason, new.time_us, new.baseline_us, new.at,
        new.imported, new.outcome = 'accepted' AND new.stage != 'measured', new.outcome != 'accepted'
    ) ON CONFLICT (problem, candidate) DO UPDATE SET
        stage = excluded.stage, outcome = excluded.outcome, reason = excluded.reason, time_us = excluded.time_us,
        baseline_us = excluded.baseline_us, at = excluded.at,
        proven = excluded.outcome = 'accepted' AND (proven OR excluded.proven),
        strikes = (strikes + 1) * excluded.strikes
    WHERE imported = excluded.imported
        AND NOT (outcome != 'accepted' AND stage != 'measured' AND excluded.stage = 'measured');
END;
CREATE TEMP TABLE earlier AS SELECT * FROM measurements ORDER BY rowid;
DELETE FROM measurements;
INSERT INTO measurements SELECT * FROM earlier ORDER BY rowid;
DROP TABLE earlier;

CREATE TABLE overlaps (
    pattern TEXT NOT NULL, hardware TEXT NOT NULL, world_size INTEGER NOT NULL, dtype TEXT NOT NULL,
    sizes TEXT NOT NULL, setting TEXT NOT NULL, record TEXT NOT NULL, imported INTEGER NOT NULL, at REAL NOT NULL,
    PRIMARY KEY (pattern, hardware, world_size, dtype, sizes, setting)
);
"""

_REGIONS = """
CREATE TABLE regions (
    task TEXT NOT NULL, hardware TEXT NOT NULL, terms TEXT NOT NULL, record TEXT NOT NULL, at REAL NOT NULL,
    PRIMARY KEY (task, hardware, terms)
);
"""

SCRIPTS = (_KERNELS, _TRANSFER, _REGIONS)
VERSION = len(SCRIPTS)


def upgrade(db: sqlite3.Connection) -> None:
    """All or nothing. Raises DatabaseError for a database that is not ours to change."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version == VERSION and db.execute("SELECT 1 FROM sqlite_master WHERE name = 'standings'").fetchone():
        if db.execute("PRAGMA journal_mode").fetchone()[0] != "wal":  # a copy starts without it
            db.execute("PRAGMA journal_mode = WAL")
        return
    if not 0 <= version <= VERSION:
        raise sqlite3.DatabaseError(f"its format is version {version}, and this hotloop reads up to version {VERSION}")
    tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if version == VERSION or (not tables >= {"problems", "candidates", "measurements"} if version else tables):
        raise sqlite3.DatabaseError("it is another program's database")
    db.execute("PRAGMA journal_mode = WAL")
    db.executescript(f"BEGIN IMMEDIATE; {''.join(SCRIPTS[version:])} PRAGMA user_version = {VERSION}; COMMIT;")
