"""`zo-fed report`: read run folders, live or not, and write their report."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from zo_fed.errors import InputError, require
from zo_fed.report import tables
from zo_fed.report.records import Record, State, grouped, record_of
from zo_fed.report.waits import counting
from zo_fed.store.folder import live_address, recorded_data_dir
from zo_fed.store.ledger import FILE_NAME, Ledger

log = logging.getLogger(__name__)


def report(folders: Sequence[Path], out: Path) -> None:
    """Each folder is a run, or holds some."""
    require("matplotlib", "plots", "A report")
    from zo_fed.report.page import write_report

    found = {run.resolve(): run for folder in folders for run in _runs_in(folder, out)}
    with counting("Reading", list(found.values()), "run") as runs:
        records = [record for run in runs if (record := read_record(run))]
    if not records:
        raise InputError("there is nothing to report: no run has begun")
    page = write_report(groups := grouped(records), out)
    log.info("%s\n\nReport: %s", tables.as_text(tables.results(groups)), page)


def read_record(folder: Path) -> Record | None:
    live = live_address(folder) is not None
    with Ledger(folder) as ledger:
        if not (ledger.rounds or ledger.fact("spec")):
            log.warning("Left out %s, which has not begun.", folder)
            return None
        spec, headline = ledger.spec(), ledger.fact("headline")
        state: State = (
            "finished"
            if ledger.rounds >= spec["iterations"] and (ledger.rounds or ledger.scores())
            else "interrupted"
        )
        state = "running" if live else "diverged" if ledger.fact("diverged") else state
        data = recorded_data_dir(folder, spec["dataset"])
        options = spec | {"data_dir": data and str(data)}
        if Path(spec["large_model"]).name.startswith("base-"):  # each run has its own copy
            options["large_model"] = spec["fingerprint"]
        if spec.get("model_kind") == "causal":  # as in every run of format 1
            options["model_kind"] = "auto"
        try:
            lines = map(json.loads, ledger.lines())
            return record_of(
                str(folder), state, options, headline, lines, ledger.test_line(), ledger.best_line()
            )
        except (ValueError, TypeError, LookupError, RecursionError):
            raise ledger.damaged("its metrics") from None


def _runs_in(folder: Path, out: Path) -> Iterator[Path]:
    if (folder / FILE_NAME).is_file():
        yield folder
    elif inside := sorted(folder.glob(f"*/{FILE_NAME}")):
        yield from (ledger.parent for ledger in inside)
    elif folder.resolve() != out.resolve():  # which a shell's * also finds
        raise InputError(f"{folder} is not a run folder, and holds none: it has no {FILE_NAME}")
