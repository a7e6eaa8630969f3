"""The journal: every group drawn, episode finished and batch trained, in one SQLite file."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zstandard

from surfrl.errors import InputError, RunError
from surfrl.v1.episode_pb2 import OUTCOME_UNSCORED, Episode

FORMAT = 1
JOURNAL_FILE = "journal.sqlite"
FOREVER = -1  # in place of a version, for screenshots that are always kept

_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE groups (
    id INTEGER PRIMARY KEY,     -- the nth group drawn, from 0
    position INTEGER NOT NULL,  -- of its task among the training tasks
    version INTEGER NOT NULL,   -- served when it was drawn
    step INTEGER,               -- the learner step that accounts for it
    fate TEXT                   -- trained, uniform, unscored or stale
);
CREATE INDEX groups_by_step ON groups (step);
CREATE TABLE episodes (
    id INTEGER PRIMARY KEY,
    phase TEXT NOT NULL,        -- train, before, after or eval
    round INTEGER NOT NULL,     -- the version evaluated; 0 in training
    grp INTEGER NOT NULL,       -- its group; in evaluation, its number
    member INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    final INTEGER NOT NULL,     -- 0 if it was run again
    task_id TEXT NOT NULL,
    site TEXT NOT NULL,
    level TEXT NOT NULL,
    version INTEGER NOT NULL,   -- the oldest that sampled any of its tokens
    outcome INTEGER NOT NULL,   -- surfrl.v1.Outcome
    reward REAL NOT NULL,
    length INTEGER NOT NULL,    -- episode steps
    UNIQUE (phase, round, grp, member, attempt)
);
CREATE TABLE records (id INTEGER PRIMARY KEY, episode BLOB NOT NULL);  -- zstd of surfrl.v1.Episode
CREATE TABLE steps (
    step INTEGER PRIMARY KEY,
    batch TEXT NOT NULL,        -- JSON: [[episode id, advantage, group], …]
    metrics TEXT                -- JSON, once the step is committed
);
CREATE TABLE rests (site TEXT PRIMARY KEY, until REAL NOT NULL);  -- sites that blocked the agent
CREATE TABLE screenshots (
    version INTEGER,            -- of an episode that shows it; -1 for an evaluation
    digest TEXT,
    PRIMARY KEY (version, digest)
) WITHOUT ROWID;
CREATE INDEX screenshots_by_digest ON screenshots (digest);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class Slot:
    """The place that one episode fills in a run."""

    phase: str
    round: int
    group: int
    member: int


@dataclass(frozen=True)
class Entry:
    """A finished episode, without its steps."""

    id: int
    group: int
    member: int
    task_id: str
    site: str
    level: str
    version: int
    outcome: int
    reward: float


Member = tuple[int, float, int]  # of a batch: episode id, advantage, group

_ENTRY = "id, grp, member, task_id, site, level, version, outcome, reward"


class Journal:
    """A write survives the process's death once it returns; a batch or step, also the machine's."""

    def __init__(self, folder: Path, *, write: bool = False) -> None:
        self.path = folder / JOURNAL_FILE
        if not write and not self.path.is_file():
            raise InputError(f"{folder} is no run folder: it has no {JOURNAL_FILE}.")
        with self._errors():
            self._db = sqlite3.connect(self.path, timeout=30, check_same_thread=False)
            found = self._db.execute("PRAGMA user_version").fetchone()[0]
            if found > FORMAT:
                raise InputError(
                    f"{self.path} has format {found}, and this surfrl reads up to {FORMAT}. "
                    "Upgrade surfrl."
                )
            if write:
                self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
                if not found:
                    self._db.executescript(_SCHEMA)
            else:
                self._db.execute("PRAGMA query_only = ON")
        self._durable = False
        self.empty = not (write or found)

    def close(self) -> None:
        self._db.close()

    def query(self, sql: str, *values: object) -> list[Any]:
        with self._errors():
            return self._db.execute(sql, values).fetchall()

    def fact(self, key: str) -> str | None:
        rows = [] if self.empty else self.query("SELECT value FROM facts WHERE key = ?", key)
        return str(rows[0][0]) if rows else None

    def set_facts(self, **facts: str) -> None:
        with self._transaction(durable=True) as db:
            db.executemany("REPLACE INTO facts VALUES (?, ?)", facts.items())

    def add_group(self, group: int, position: int, version: int) -> None:
        with self._transaction() as db:
            db.execute(
                "INSERT INTO groups VALUES (?, ?, ?, NULL, NULL)", (group, position, version)
            )

    def groups_drawn(self) -> int:
        return int(self.query("SELECT coalesce(max(id) + 1, 0) FROM groups")[0][0])

    def groups_of(self, step: int | None) -> list[tuple[int, int, int, str | None]]:
        """Id, position, version and fate of a step's groups; with None, of those in no step yet."""
        columns = "id, position, version, fate"
        return self.query(f"SELECT {columns} FROM groups WHERE step IS ? ORDER BY id", step)

    def add_episode(
        self, slot: Slot, episode: Episode, site: str, level: str, version: int, final: bool
    ) -> Entry:
        place = (slot.phase, slot.round, slot.group, slot.member)
        values = (episode.task_id, site, level, version, episode.outcome, episode.reward)
        with self._transaction() as db:
            row = db.execute(
                "INSERT INTO episodes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*place, self.attempts(slot), final, *values, len(episode.steps)),
            ).lastrowid
            record = zstandard.compress(episode.SerializeToString(), 1)
            db.execute("INSERT INTO records VALUES (?, ?)", (row, record))
            seen = {step.observation.screenshot for step in episode.steps} | {
                episode.last.screenshot
            }
            kept_by = version if slot.phase == "train" else FOREVER
            pairs = [(kept_by, digest) for digest in seen if digest]
            db.executemany("INSERT OR IGNORE INTO screenshots VALUES (?, ?)", pairs)
        assert row is not None
        return Entry(row, slot.group, slot.member, *values)

    def attempts(self, slot: Slot) -> int:
        sql = (
            "SELECT count(*) FROM episodes WHERE phase = ? AND round = ? AND grp = ? AND member = ?"
        )
        return int(self.query(sql, slot.phase, slot.round, slot.group, slot.member)[0][0])

    def entries(self, phase: str, round: int, group: int | None = None) -> list[Entry]:
        """The last attempts of an evaluation, or of one group."""
        sql = f"SELECT {_ENTRY} FROM episodes WHERE phase = ? AND round = ? AND final"
        if group is None:
            rows = self.query(f"{sql} ORDER BY grp, member", phase, round)
        else:
            rows = self.query(f"{sql} AND grp = ? ORDER BY member", phase, round, group)
        return [Entry(*row) for row in rows]

    def reopen_unscored(self, phase: str, round: int) -> None:
        with self._transaction() as db:
            sql = "UPDATE episodes SET final = 0 WHERE phase = ? AND round = ? AND outcome = ?"
            db.execute(sql, (phase, round, OUTCOME_UNSCORED))

    def rest_site(self, site: str, until: float) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO rests VALUES (?, ?)", (site, until))

    def resting_sites(self) -> list[tuple[str, float]]:
        return self.query("SELECT site, until FROM rests")

    def episode(self, id: int) -> Episode:
        [(record,)] = self.query("SELECT episode FROM records WHERE id = ?", id)
        with self._errors():
            return Episode.FromString(zstandard.decompress(record))

    def add_batch(self, step: int, batch: Sequence[Member], fates: Mapping[int, str]) -> None:
        with self._transaction(durable=True) as db:
            db.execute("INSERT INTO steps VALUES (?, ?, NULL)", (step, json.dumps(batch)))
            rows = [(step, fate, group) for group, fate in fates.items()]
            db.executemany("UPDATE groups SET step = ?, fate = ? WHERE id = ?", rows)

    def batch(self, step: int) -> list[Member] | None:
        rows = self.query("SELECT batch FROM steps WHERE step = ?", step)
        return [tuple(member) for member in json.loads(rows[0][0])] if rows else None

    def commit_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        with self._transaction(durable=True) as db:
            db.execute("UPDATE steps SET metrics = ? WHERE step = ?", (json.dumps(metrics), step))

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        rows = self.query("SELECT metrics FROM steps WHERE metrics IS NOT NULL ORDER BY step")
        return [json.loads(text) for (text,) in rows]

    def forget_screenshots(self, before: int, keep: Iterable[int]) -> list[str]:
        """Unlists the screenshots of old versions, and gives those that nothing else shows."""
        old = "version BETWEEN 0 AND ? AND version NOT IN (SELECT value FROM json_each(?))"
        with self._transaction() as db:
            sql = f"DELETE FROM screenshots WHERE {old} RETURNING digest"
            digests = {row[0] for row in db.execute(sql, (before - 1, json.dumps(list(keep))))}
        sql = "SELECT 1 FROM screenshots WHERE digest = ? LIMIT 1"
        return [digest for digest in digests if not self.query(sql, digest)]

    @contextlib.contextmanager
    def _transaction(self, durable: bool = False) -> Iterator[sqlite3.Connection]:
        with self._errors():
            if durable != self._durable:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._durable = durable
            with self._db:
                yield self._db

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, zstandard.ZstdError) as error:
            if isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError):
                raise
            if isinstance(error, sqlite3.OperationalError):
                advice = "If the disk is full, free some space and run the same command again."
            else:
                advice = "The file is damaged; restore it from a copy."
            raise RunError(f"Cannot use {self.path}: {error}. {advice}") from None
