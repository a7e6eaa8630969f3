"""The judge's verdicts and what they cost, in SQLite, so that both outlive a restart."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from surfrl.errors import InputError, RunError

FORMAT = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS verdicts (question TEXT PRIMARY KEY, verdict TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS usage (name TEXT PRIMARY KEY, amount REAL NOT NULL);
PRAGMA user_version = {FORMAT};
"""


class VerdictCache:
    """Opens its file at the first use, so that a run without a judge has none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    def get(self, question: str) -> str | None:
        with self._transaction() as database:
            query = "SELECT verdict FROM verdicts WHERE question = ?"
            row = database.execute(query, (question,)).fetchone()
        return str(row[0]) if row else None

    def put(self, question: str, verdict: str) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", (question, verdict))

    def count(self, **amounts: float) -> None:
        with self._transaction() as database:
            database.executemany(
                "INSERT INTO usage VALUES (?, ?) "
                "ON CONFLICT (name) DO UPDATE SET amount = amount + excluded.amount",
                amounts.items(),
            )

    def usage(self) -> dict[str, float]:
        if not self._path.exists():
            return {}
        with self._transaction() as database:
            return dict(database.execute("SELECT name, amount FROM usage"))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self._connection = self._connection or self._open()
            with self._connection:
                yield self._connection
        except sqlite3.OperationalError as error:
            raise RunError(f"Cannot use the judge's cache {self._path}: {error}.") from None
        except sqlite3.DatabaseError as error:
            raise RunError(
                f"The judge's cache {self._path} is damaged ({error}). Delete it: only cached "
                "verdicts and the cost so far are lost."
            ) from None

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_failure:
            connection = sqlite3.connect(self._path, check_same_thread=False)
            on_failure.callback(connection.close)
            if (found := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise InputError(
                    f"{self._path} has format {found}, and this surfrl reads {FORMAT}. "
                    "Upgrade surfrl."
                )
            connection.executescript(_SCHEMA)
            on_failure.pop_all()
        return connection
