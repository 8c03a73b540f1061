"""Stores result files in SQLite. Each file is called a part, so a sharded run has one part for each shard.

A folder of result files is linked into a temporary database, which reads a run's results when they are first needed.
"""

import contextlib
import dataclasses
import hashlib
import json
import sqlite3
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from conformance.checks.result import Key, Result
from conformance.errors import BadInput
from conformance.results import files, migration
from conformance.results.runs import Run, is_generated, parse_shard
from conformance.system.archive import check_format

FORMAT = 1
WINDOW = 30
"""The number of runs that are looked at to judge one, counting itself."""
_APPLICATION_ID = 0x50545254
_SHARD_WINDOW = timedelta(hours=12)
"""Shards with no `--run-id` belong to one run only if they started within this time."""
_SCHEMA = """
CREATE TABLE runs (name TEXT PRIMARY KEY, passed INTEGER, promoted TEXT);
CREATE TABLE parts (id INTEGER PRIMARY KEY, run TEXT, header TEXT, notes TEXT, gaps TEXT, digest TEXT UNIQUE);
CREATE INDEX parts_by_run ON parts (run);
CREATE TABLE series (id INTEGER PRIMARY KEY, "case" TEXT, definition TEXT, op TEXT, target TEXT, "check" TEXT,
                     UNIQUE ("case", definition, op, target, "check"));
CREATE TABLE results (part INTEGER, series INTEGER, outcome TEXT, value REAL, detail TEXT,
                      PRIMARY KEY (part, series)) WITHOUT ROWID
"""
_SERIES_FIELDS = ("case", "definition", "op", "target", "check")
"""Results of different runs that agree in these fields form one series."""
_COLUMNS = (*_SERIES_FIELDS, "outcome")
_JUDGED = frozenset(("anchors", "origins"))
"""A history adds these fields to a result."""


def is_history(path: Path) -> bool:
    """Return whether the path is an SQLite database."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(15) == b"SQLite format 3"
    return False


def headline(result: Result) -> float | None:
    """Return the number that is plotted for a result: its median latency, its share of the budget or its plan size."""
    if result.latency_us:
        return statistics.median(result.latency_us)
    return result.plan_bytes if result.budget_used is None else result.budget_used


class RunExists(BadInput):
    """The history holds other results under the same name."""


class History:
    def __init__(self, path: Path | None = None, name: str = "the temporary history") -> None:
        """Open or create the database at `path`. Without a path, the history is kept in a temporary file."""
        self._name = f"the history {path}" if path else name
        self._series_ids: dict[tuple[str, ...], int] = {}
        self.files: dict[str, dict[Path, str | None]] = {}
        """The linked files of each run, with their shards."""
        self._unread: set[str] = set()
        self.changed: set[str] = set()
        """The runs that were added, promoted, concluded or removed."""
        with self._errors_as_bad_input():
            self._db = sqlite3.connect(path or "", timeout=600, isolation_level=None)
            if not self._has_schema():
                self._create_schema()

    def close(self) -> None:
        self._db.close()

    def copy(self) -> "History":
        """Return a temporary copy, to which runs can be added without changing the original file."""
        copy = History()
        with self._errors_as_bad_input():
            self._db.backup(copy._db)
        return copy

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Run the block in one transaction, or in the one that is already open. Other writers wait until it ends."""
        if self._db.in_transaction:
            yield
            return
        with self._errors_as_bad_input():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._db.execute("COMMIT")
            except BaseException:
                self._db.rollback()
                self._series_ids.clear()
                raise

    def add(self, part: Run, replace: bool = False) -> tuple[str, bool]:
        """Add a part. Return the name of the run that it belongs to, and whether the history changed.

        A stored part that did not finish is replaced by its own continuation. Any other needs `replace`, which also
        withdraws the run's promotion.
        """
        self.read([self._run_name_for(part)])
        with self.writing():
            name, is_new = self._add(part, self._run_name_for(part), replace)
        self.changed.update([name] if is_new else [])
        return name, is_new

    def link(self, path: Path) -> bool:
        """Add what the first and last lines of a result file say. Return False if it ends within its first line."""
        if part := files.read_ends(path):
            try:
                name = self._add(part, self._run_name_for(part))[0]
            except RunExists:
                name = self._add(part, self._spare_name(part))[0]
            self.files.setdefault(name, {})[path] = part.shard
            self._unread.add(name)
        return part is not None

    def read(self, names: Iterable[str]) -> None:
        """Read the linked files of these runs whole."""
        for name in self._unread.intersection(names):
            parts = list(map(files.read, self.files[name]))
            self._unread.remove(name)
            with self.writing():
                self._delete(name)
                for part in parts:
                    self._add(part, name, replace=True)

    def at_hand(self, runs: Sequence[Run]) -> list[Run]:
        """Return the latest of the runs, and those others that need not be read from files."""
        return [run for run in runs[:-WINDOW] if run.id not in self._unread] + list(runs[-WINDOW:])

    def _add(self, part: Run, name: str, replace: bool = False) -> tuple[str, bool]:
        rows = _rows(part.results)
        digest = _digest(part, rows)
        with self.writing():
            if duplicates := self._query("SELECT run FROM parts WHERE digest = ?", digest):
                return duplicates[0][0], False
            for part_id, stored in self._parts_without_results(name):
                same_shard_count = _shard_count(stored) == _shard_count(part)
                if not same_shard_count and not replace:
                    raise RunExists(f"{self._name} holds a run {name} with a different number of shards")
                if same_shard_count and stored.shard != part.shard:
                    continue
                held = self._results(part_id, None) if stored.started == part.started else None
                if held is not None and part.gaps and len(held) >= len(rows):
                    return name, False  # `part` is an earlier copy of the stored file
                if held is not None and _digest(stored, _rows(held)) == digest:
                    return name, False  # an earlier release stored it, with another digest
                if not replace and not (stored.gaps and stored.started == part.started):
                    raise RunExists(f"{self._name} holds other results for the run {name}; --replace overwrites them")
                self._query("UPDATE runs SET promoted = NULL WHERE name = ?", name)
                self._query("DELETE FROM results WHERE part = ?", part_id)
                self._query("DELETE FROM parts WHERE id = ?", part_id)
            self._insert_part(name, part, rows, digest)
        return name, True

    def add_beside(self, part: Run) -> str:
        """Add a part to a temporary history and return its run's name, which is changed if other results have it."""
        try:
            return self.add(part)[0]
        except RunExists:
            return self.add(dataclasses.replace(part, id=self._spare_name(part)))[0]

    def _spare_name(self, part: Run) -> str:
        return f"{part.id} ({len(self.runs()) + 1})"

    def remove(self, names: Iterable[str]) -> None:
        """Delete the runs. Outside a transaction, the space is given back."""
        with self.writing():
            for name in names:
                self._delete(name)
                self.changed.add(name)
        if not self._db.in_transaction:
            self._query("VACUUM")

    def _delete(self, name: str) -> None:
        self._query("DELETE FROM results WHERE part IN (SELECT id FROM parts WHERE run = ?)", name)
        self._query("DELETE FROM parts WHERE run = ?", name)
        self._query("DELETE FROM runs WHERE name = ?", name)

    def runs(self) -> list[Run]:
        """Return all runs, oldest first and without their results."""
        names = [name for (name,) in self._query("SELECT name FROM runs")]
        runs = [_merge_parts(name, self.parts(name, only=())) for name in names]
        return sorted(runs, key=lambda run: (run.started, run.id))

    def load(self, name: str, only: Collection[Key] | None = None) -> Run:
        """Return the run with its shards merged. With `only`, just the results of those checks are loaded."""
        return _merge_parts(name, self.parts(name, only))

    def parts(self, name: str, only: Collection[Key] | None = None) -> list[Run]:
        """Return the run's parts as they were added, each with `passed` and `promoted` of the whole run."""
        self.read([name] if only is None or only else [])
        stored_parts = self._parts_without_results(name)
        if not stored_parts:
            raise BadInput(f"{self._name} has no run {name}")
        [(passed, promoted)] = self._query("SELECT passed, promoted FROM runs WHERE name = ?", name)
        for part_id, part in stored_parts:
            part.passed = None if passed is None else bool(passed)
            part.promoted = promoted
            part.results = self._results(part_id, only)
        return [part for _, part in stored_parts]

    def series(self) -> dict[tuple[str, ...], int]:
        """Return the id of each series, by its case, definition, op, target and check."""
        return {tuple(key): series_id for series_id, *key in self._query("SELECT * FROM series")}

    def points(self, name: str) -> list[tuple[int, str, float | None]]:
        """Return the series id, the outcome and the `headline` of each result of a run."""
        self.read([name])
        select_parts = "SELECT id FROM parts WHERE run = ?"
        return self._query(f"SELECT series, outcome, value FROM results WHERE part IN ({select_parts})", name)

    def failed_checks(self, name: str) -> list[Key]:
        self.read([name])
        select = 'SELECT "case", target, "check" FROM results CROSS JOIN series ON series = id'
        return self._query(f"{select} WHERE outcome = 'failed' AND part IN (SELECT id FROM parts WHERE run = ?)", name)

    def update(self, name: str, results: Iterable[Result]) -> None:
        """Store again some results of a run, after their `anchors` or `origins` have been set."""
        parts = "SELECT id FROM parts WHERE run = ?"
        with self.writing():
            for result in results:
                series_id, *_, detail = self._result_row(result, result.to_json())
                update = f"UPDATE results SET detail = ? WHERE series = ? AND part IN ({parts})"
                self._query(update, detail, series_id, name)

    def set_passed(self, name: str, passed: bool) -> None:
        self._query("UPDATE runs SET passed = ? WHERE name = ?", passed, name)

    def set_promoted(self, name: str, when: str | None) -> None:
        self.read([name])
        self._query("UPDATE runs SET promoted = ? WHERE name = ?", when, name)
        self.changed.add(name)

    def set_conclusion(self, name: str, problems: list[str], unproved: list[str], excused: Collection[Key]) -> None:
        """Store what a comparison found, on which the run's verdict depends."""
        for part_id, part in self._parts_without_results(name):
            part.problems, part.unproved, part.excused = problems, unproved, sorted(excused)
            self._query(
                "UPDATE parts SET header = ? WHERE id = ?", json.dumps(part.header() | part.conclusion()), part_id
            )
        self.changed.add(name)

    def _run_name_for(self, part: Run) -> str:
        """Return the name of the run that the part belongs to.

        A shard with no `--run-id` joins the latest run that has the same configuration and still lacks that shard.
        """
        if not (part.shard and is_generated(part.id)):
            return part.id
        unnamed_runs = {}
        for run in reversed(self.runs()):
            if is_generated(run.id):
                unnamed_runs[run.id] = [stored for _, stored in self._parts_without_results(run.id)]
        for name, stored_parts in unnamed_runs.items():
            if any(stored.id == part.id for stored in stored_parts):
                return name
        for name, stored_parts in unnamed_runs.items():
            if _is_missing_shard(part, stored_parts):
                return name
        return part.id

    def _parts_without_results(self, name: str) -> list[tuple[int, Run]]:
        """Return each part of the run, paired with its row id."""
        rows = self._query("SELECT id, header, notes, gaps FROM parts WHERE run = ? ORDER BY id", name)
        return [
            (part_id, Run.from_lines(json.loads(header), {"notes": json.loads(notes), "gaps": json.loads(gaps)}))
            for part_id, header, notes, gaps in rows
        ]

    def _results(self, part_id: int, only: Collection[Key] | None) -> dict[Key, Result]:
        select = 'SELECT "case", definition, op, target, "check", outcome, detail FROM series'
        one = f'{select} CROSS JOIN results ON series = id WHERE part = ? AND "case" = ? AND target = ? AND "check" = ?'
        if only is None:
            rows = self._query(f"{select} JOIN results ON series = id WHERE part = ?", part_id)
        else:
            rows = [row for key in only for row in self._query(one, part_id, *key)]
        results = (migration.result_of(json.loads(row[-1]) | dict(zip(_COLUMNS, row, strict=False))) for row in rows)
        return {result.key: result for result in results}

    def _insert_part(self, name: str, part: Run, rows: list[dict[str, Any]], digest: str) -> None:
        """Store the part in the run called `name`. `rows` are its results as JSON objects."""
        self._query("INSERT OR IGNORE INTO runs (name) VALUES (?)", name)
        update_run = "UPDATE runs SET passed = ?, promoted = COALESCE(?, promoted) WHERE name = ?"
        self._query(update_run, part.passed, part.promoted, name)
        header = json.dumps(part.header() | part.conclusion())
        notes = json.dumps(part.notes)
        gaps = json.dumps(part.gaps)
        insert_part = "INSERT INTO parts VALUES (NULL, ?, ?, ?, ?, ?) RETURNING id"
        [(part_id,)] = self._query(insert_part, name, header, notes, gaps, digest)
        table_rows = [
            (part_id, *self._result_row(part.results[row["case"], row["target"], row["check"]], row)) for row in rows
        ]
        self._db.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?)", table_rows)

    def _result_row(self, result: Result, fields: dict[str, Any]) -> tuple[object, ...]:
        """Return a row of the `results` table, less its part. The fields that have a column leave `fields`."""
        series_id = self._series_id(tuple(fields.pop(name) for name in _SERIES_FIELDS))
        outcome = fields.pop("outcome")
        return series_id, outcome, headline(result), json.dumps(fields, separators=(",", ":"))

    def _series_id(self, key: tuple[str, ...]) -> int:
        """Return the id of the series, and create the series if it is new."""
        if key not in self._series_ids:
            # The update changes nothing. It makes the statement return the row that is already there.
            upsert = "INSERT INTO series VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET op = op RETURNING id"
            [(series_id,)] = self._query(upsert, *key)
            self._series_ids[key] = series_id
        return self._series_ids[key]

    def _create_schema(self) -> None:
        with self.writing():
            if self._has_schema():  # another process created it while this one waited for the lock
                return
            for statement in _SCHEMA.split(";"):
                self._db.execute(statement)
            self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def _has_schema(self) -> bool:
        """Return whether the database has its tables. Raise if they are another program's, or a later release's."""
        [(application_id, version, table_count)] = self._query(
            "SELECT application_id, user_version, (SELECT COUNT(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if not table_count:
            return False
        if application_id != _APPLICATION_ID:
            raise BadInput(f"{self._name} is some other program's database")
        check_format(version, FORMAT, self._name)
        return True

    def _query(self, statement: str, *parameters: object) -> list[Any]:
        with self._errors_as_bad_input():
            return self._db.execute(statement, parameters).fetchall()

    @contextlib.contextmanager
    def _errors_as_bad_input(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeEncodeError) as error:
            raise BadInput(f"{self._name} cannot be used: {error}") from error


def _rows(results: dict[Key, Result]) -> list[dict[str, Any]]:
    return [results[key].to_json() for key in sorted(results)]


def _digest(part: Run, rows: list[dict[str, Any]]) -> str:
    """Return the hash by which a file that was already added is recognized."""
    rows = [
        row if _JUDGED.isdisjoint(row) else {name: row[name] for name in row if name not in _JUDGED} for row in rows
    ]
    return hashlib.sha256(json.dumps([part.header(), part.gaps, rows]).encode()).hexdigest()


def _shard_count(part: Run) -> int:
    """Return the N of the part's `--shard I/N`, or 0 if its run is not sharded."""
    return parse_shard(part.shard)[1] if part.shard else 0


def _configuration(part: Run) -> dict[str, object]:
    """Return the settings and versions that all shards of one run must share. Their drivers may differ."""
    versions = {name: part.environment.get(name) for name in ("gpu", "edition", "tensorrt", "paddle", "commit")}
    return {"tier": part.tier, "seed": part.seed, "selection": part.selection, **versions}


def _is_missing_shard(part: Run, stored_parts: list[Run]) -> bool:
    """Return whether `part` fits the run that has `stored_parts`, as a shard that the run still lacks."""
    first = stored_parts[0]
    time_apart = abs(datetime.fromisoformat(first.started) - datetime.fromisoformat(part.started))
    return (
        all(stored.shard != part.shard for stored in stored_parts)
        and _shard_count(first) == _shard_count(part)
        and time_apart < _SHARD_WINDOW
        and _configuration(first) == _configuration(part)
    )


def _merge_parts(name: str, parts: list[Run]) -> Run:
    """Return the parts as one run. A missing shard, or shards whose configurations differ, make it incomplete."""
    first = min(parts, key=lambda part: part.started)
    shard_count = _shard_count(parts[0])
    present = {parse_shard(part.shard)[0] for part in parts if part.shard}
    missing = [index for index in range(1, shard_count + 1) if index not in present]
    gaps = [gap for part in parts for gap in part.gaps]
    if missing[1:]:
        gaps.append(f"shards {', '.join(map(str, missing))} of {shard_count} are missing")
    elif missing:
        gaps.append(f"shard {missing[0]}/{shard_count} is missing")
    for setting in _configuration(first):
        values = {str(_configuration(part)[setting]) for part in parts}
        if len(values) > 1:
            gaps.append(f"the shards differ in {setting}: {', '.join(sorted(values))}")
    results = {key: result for part in parts for key, result in part.results.items()}
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    merged = dataclasses.replace(first, id=name, shard=None, results=results, notes=notes, gaps=gaps)
    merged.require_gpu = any(part.require_gpu for part in parts)
    merged.stopped_at_failure = not missing and all(part.stopped_at_failure for part in parts if part.gaps)
    merged.problems = list(dict.fromkeys(problem for part in parts for problem in part.problems))
    merged.unproved = list(dict.fromkeys(claim for part in parts for claim in part.unproved))
    merged.without_evidence = list(dict.fromkeys(what for part in parts for what in part.without_evidence))
    merged.excused = [key for part in parts for key in part.excused if key in part.results]
    return merged
