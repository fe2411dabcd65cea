"""`prefixgate usage`, on the committed sample of the file's first version."""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.cli.main import main
from prefixgate.gateway.records.usage import Counts, Slot, add_usage, hours_of, stored_owner
from prefixgate.gateway.timespec import moment

SAMPLE = Path(__file__).with_name("version1.db")


def usage(*arguments, files=(SAMPLE,)):
    return CliRunner().invoke(main, ["usage", *(f"--db={file}" for file in files), *arguments])


def rows(*arguments, **options):
    return [
        tuple(row.values()) for row in json.loads(usage("--json", *arguments, **options).stdout)
    ]


def test_the_first_version_opens_whole_and_can_be_added_to(tmp_path):
    assert json.loads(usage("--json").stdout)[-1] == {
        "key": "shop",
        "model": "m",
        "requests": 3,
        "prompt_tokens": 150,
        "cached_tokens": 64,
        "output_tokens": 25,
    }
    copy = Path(shutil.copy(SAMPLE, tmp_path))
    add_usage(copy, {Slot(0, "shop", "m"): Counts(1, 1, 1, 1)}, {}, 0)
    assert rows("--by=key", files=[copy]) == [
        (None, 3, 30, 16, 9),
        ("=1+1", 1, 7, 0, 3),
        ("shop", 4, 151, 65, 26),
    ]
    assert stored_owner(copy, "resp_1") == "red"


@pytest.mark.parametrize(
    ("period", "requests"),
    [
        (["--since=2026-03-01T10:00"], 5),
        (["--since=2026-03-01 11:30+01:00"], 5),
        (["--until=2026-03-01T10:00Z"], 2),
        (["--until=2026-03-01t10:00:01z"], 4),
        (["--since=2026-03-01", "--until=2026-03-02"], 4),
        (["--since=1h"], 0),
    ],
)
def test_a_period_has_each_hour_that_it_touches(period, requests):
    assert sum(row[1] for row in rows("--by", "Hour", *period)) == requests


@given(st.integers(0, 10**6), st.integers(1, 10**5), st.integers(1, 10**5))
def test_periods_that_meet_on_the_hour_neither_overlap_nor_leave_a_gap(hour, before, after):
    edge = hour * 3600
    assert hours_of(edge - before, edge)[1] + 3600 == hours_of(edge, edge + after)[0]


def test_spans_count_back_from_now():
    assert [moment(text, 1e6) for text in ("90s", "1h30m", " 2 D ")] == [999910, 994600, 827200]


def test_a_name_stays_text_in_a_spreadsheet_and_the_table_adds_up():
    table = list(csv.reader(usage("--csv", "--by=day,key").stdout.splitlines()))
    assert table[:2] == [
        ["day", "key", *Counts._fields],
        ["2026-03-01", "'=1+1", "1", "7", "0", "3"],
    ]
    assert usage().stdout.splitlines()[-1].split() == ["total", "7", "187", "80", "37"]


def test_several_gateways_files_add_up_but_a_copy_does_not(tmp_path):
    add_usage(other := tmp_path / "other.db", {Slot(0, "", "n"): Counts(1)}, {}, 0)
    files = [SAMPLE, other, shutil.copy(SAMPLE, tmp_path)]
    assert rows("--by=model", files=files) == [("m", 4, 157, 64, 28), ("n", 4, 30, 16, 9)]


def test_what_cannot_be_read_is_named(tmp_path):
    later, foreign = Path(shutil.copy(SAMPLE, tmp_path)), tmp_path / "foreign.db"
    for path, statement in (later, "PRAGMA user_version = 2"), (foreign, "CREATE TABLE t (a)"):
        with closing(sqlite3.connect(path)) as file:
            file.execute(statement)
    for result, cause in [
        (usage(files=[later]), "a later prefixgate"),
        (usage(files=[foreign]), "not a usage file"),
        (usage(files=[__file__]), "not a database"),
        (usage(files=[tmp_path / "none.db"]), "no usage file"),
        (usage("--since=01/02/2026"), "2026-03-01"),
        (usage("--since=1h", "--until=2h"), "empty"),
        (usage("--by=team"), "hour, day, key, model"),
    ]:
        assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert not (tmp_path / "none.db").exists()


def test_every_upsert_names_its_conflict_as_sqlite_before_3_35_demands(tmp_path, monkeypatch):
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_trace_callback(statements.append)
        return database

    monkeypatch.setattr(sqlite3, "connect", traced)
    add_usage(tmp_path / "usage.db", {Slot(0, "ann", "m"): Counts(1)}, {"resp_1": "a"}, 0)
    assert set(re.findall(r"(?i)ON\s+CONFLICT\s*(\S)", " ".join(statements))) == {"("}
