"""The state of the gateways on one host, in the user's state folder."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gateway.state.store import Batch, Entry, StoreError

FORMAT = 1
KEPT_EVENTS = 10_000
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, stamp REAL NOT NULL, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS counters (key TEXT PRIMARY KEY, total NUMERIC NOT NULL);
CREATE TABLE IF NOT EXISTS leases (name TEXT PRIMARY KEY, holder TEXT NOT NULL, until REAL NOT NULL);
CREATE TABLE IF NOT EXISTS events (event BLOB NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS revision AS SELECT 0 AS number;
PRAGMA user_version = {FORMAT};
"""


class SqliteStore:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "gateway.sqlite"
        self._lock = threading.Lock()
        try:
            self.path.touch(mode=0o600)
            self._db = sqlite3.connect(self.path, timeout=10, check_same_thread=False)
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise StoreError(f"{self.path} was written by a newer release (format {found}); upgrade to open it")
            if found == 0:
                self._db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} COMMIT;")
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open {self.path}: {error}") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise StoreError(f"cannot use {self.path}: {error}") from None

    def revision(self) -> object:
        with self._transaction() as db:
            return db.execute("SELECT number FROM revision").fetchone()

    def read(self) -> dict[str, Entry]:
        with self._transaction() as db:
            return {key: Entry(stamp, value) for key, stamp, value in db.execute("SELECT * FROM settings")}

    def write(self, entries: Mapping[str, Entry]) -> None:
        with self._transaction() as db:
            db.executemany(
                "INSERT INTO settings VALUES (?, ?, ?) ON CONFLICT (key) "
                "DO UPDATE SET stamp = excluded.stamp, value = excluded.value WHERE excluded.stamp > stamp",
                [(key, *entry) for key, entry in entries.items()],
            )
            db.execute("UPDATE revision SET number = number + 1")

    def add(self, amounts: Mapping[str, float], batch: Batch | None = None) -> None:
        with self._transaction() as db:
            db.executemany(
                "INSERT INTO counters VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET total = total + excluded.total",
                amounts.items(),
            )

    def totals(self) -> dict[str, float]:
        with self._transaction() as db:
            return dict(db.execute("SELECT * FROM counters"))

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        now = time.time()
        with self._transaction() as db:
            taken = db.execute(
                "INSERT INTO leases VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE "
                "SET holder = excluded.holder, until = excluded.until WHERE holder = excluded.holder OR until < ?",
                (name, holder, now + seconds, now),
            )
            return taken.rowcount == 1

    def add_events(self, events: list[bytes]) -> None:
        with self._transaction() as db:
            db.executemany("INSERT OR IGNORE INTO events VALUES (?)", [(event,) for event in events])
            db.execute("DELETE FROM events WHERE rowid <= (SELECT max(rowid) FROM events) - ?", (KEPT_EVENTS,))

    def recent_events(self, count: int) -> list[bytes]:
        with self._transaction() as db:
            return [event for (event,) in db.execute("SELECT event FROM events ORDER BY rowid DESC LIMIT ?", (count,))]

    def close(self) -> None:
        with self._lock:
            self._db.close()
