import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.commands import call
from zo_fed.config.options import Local, Spec
from zo_fed.errors import InputError
from zo_fed.federation.folder import open_run
from zo_fed.federation.ledger import PAGE_BYTES, Ledger
from zo_fed.protocol import Entry, Step


def test_a_long_ledger_is_read_in_pages(tmp_path):
    entries = [Entry(round=r, steps=[Step(slopes=[r] * 20_000)]) for r in range(1, 11)]
    with Ledger(tmp_path, create=True) as ledger:
        for entry in entries:
            ledger.append(entry, {})
        assert sum(entry.ByteSize() for entry in ledger.page(0, 10)) < 2 * PAGE_BYTES
        assert list(ledger.entries(10)) == entries


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE entries SET entry = zeroblob(40) WHERE round = 4", "is damaged (round 4)"),
        ("DELETE FROM entries WHERE round = 2", "is damaged (round 2)"),
        ("UPDATE run SET spec = replace(spec, '365', '366')", "is damaged (its spec)"),
        ("PRAGMA user_version = 99", "format 99, of a newer zo-fed"),
    ],
)
def test_a_damaged_ledger_is_named_and_not_replayed(simulated, tmp_path, capsys, damage, message):
    run = shutil.copytree(simulated, tmp_path / "run")
    with closing(sqlite3.connect(run / "ledger.sqlite")) as database, database:
        database.execute(damage)
    assert call("export", run, "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["ledger.sqlite", "config.yaml"])
def test_someone_elses_file_is_not_overwritten(flags, tmp_path, name):
    (tmp_path / name).write_text("my notes " * 100)
    assert call("simulate", *flags, "--output-dir=.") == 2
    assert (tmp_path / name).read_text() == "my notes " * 100


def test_two_masters_cannot_share_a_folder(tmp_path):
    local = Local(output_dir=tmp_path)
    with (
        open_run(Spec(), local),
        pytest.raises(InputError, match="another master"),
        open_run(Spec(), local),
    ):
        pass
