"""Erasing samples from an SQLite file. After a DELETE their bytes would still be in its free pages."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path


def copy_without(original: Path, copy: Path, id_column: str, sample_ids: Iterable[str]) -> None:
    """Copy a database without these samples' rows, in every table that has an `id_column`."""
    with closing(sqlite3.connect(copy)) as database, database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
        database.execute("ATTACH ? AS original", [str(original)])
        (version,) = database.execute("PRAGMA original.user_version").fetchone()
        database.execute(f"PRAGMA user_version = {version}")
        database.execute("CREATE TEMP TABLE erased (id TEXT PRIMARY KEY) WITHOUT ROWID")
        database.executemany("INSERT INTO erased VALUES (?)", zip(sorted(sample_ids)))
        schema = "SELECT name, sql FROM original.sqlite_master WHERE sql IS NOT NULL ORDER BY type DESC"
        for name, definition in database.execute(schema).fetchall():  # tables, and then their indexes
            database.execute(definition)
            columns = [column[1] for column in database.execute(f"PRAGMA table_info({name})")]
            condition = f"WHERE {id_column} NOT IN erased" if id_column in columns else ""
            if columns:
                database.execute(f"INSERT INTO main.{name} SELECT * FROM original.{name} {condition}")
