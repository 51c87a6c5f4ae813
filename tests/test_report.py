"""Reports, sweeps, TensorBoard's events, and what is shown during a wait."""

import csv
import json
import logging
import os
import pty
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.commands import call, finish, lines, wait_until
from zo_fed.config.grid import read_grid
from zo_fed.launch.report import read_record
from zo_fed.report import figures, logs, waits
from zo_fed.report.records import grouped


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.rows, self._in_cell = set(), [], [], False
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        self.rows += [[]] * (tag == "tr")
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, data):
        if self._in_cell:
            self.rows[-1][-1] += data


def write_grid(tiny, text):
    small = "dataset: demo\ndevice: cpu\ntrain-batch-size: 4\neval-examples: 16\neval-iterations: 2"
    Path("grid.yaml").write_text(f"large-model: {tiny}\n{small}\n{text}")


def test_a_sweep_gives_each_groups_mean_and_spread(tiny, capsys):
    cases = "cases:\n- {method: rge}\n- {method: fast, num-pert: 4}"
    write_grid(tiny, f"iterations: 4\nseed: [1, 2, 3]\n{cases}")
    assert call("sweep", "grid.yaml") == 0
    printed, page = capsys.readouterr().out, Page("runs/grid/report/index.html")
    groups = grouped([read_record(run) for run in sorted(Path("runs/grid").glob("method*"))])
    assert [group.label for group in groups] == ["method=fast", "method=rge"]

    axes = figures.draw(figures.Plot("validation", "loss", "forward_passes"), groups).axes[0]
    for method, curve, band in zip(("fast", "rge"), axes.lines, axes.collections, strict=True):
        runs = [lines(run, "eval") for run in Path("runs/grid").glob(f"method={method}*")]
        last = [run[-1]["loss"] for run in runs]
        mean, spread = statistics.mean(last), statistics.stdev(last)
        [row] = [row for row in page.rows if row[:2] == [f"method={method}", "3"]]
        assert row[4] == f"{mean:.3f} ± {spread:.3f}"
        assert row[4] in printed
        points = [[(line["forward_passes"], line["loss"]) for line in run] for run in runs]
        np.testing.assert_allclose(curve.get_xydata(), np.mean(points, axis=0))
        assert np.isclose(band.get_paths()[0].vertices[:, 1], mean + spread).any()

    [options] = [row for row in page.rows if row[0] == "method=rge" and "calibrated" in row]
    assert {"rge", "5", "gaussian", "0.001"} < set(options)
    assert len(page.sources) == 12
    assert all(source.startswith("data:image/png") for source in page.sources)
    pdfs = list(Path("runs/grid/report").glob("*.pdf"))
    assert len(pdfs) == 12
    assert not any(b"/Type3" in pdf.read_bytes() for pdf in pdfs)


def test_a_cases_label_best_round_and_test_score_reach_every_table(tiny, one_figure):
    Path("data").mkdir()
    for split in ("train", "validation", "test"):
        rows = (f"a {word} film,{n % 2}" for n, word in enumerate(["bad", "good", split] * 3))
        Path(f"data/{split}.csv").write_text("\n".join(["sentence,label", *rows]))
    Path("grid.yaml").write_text(
        f"large-model: {tiny}\ndata-dir: data\niterations: 4\neval-iterations: 1\nlr: 0.001\n"
        "device: cpu\nbest-by: loss\ncases:\n- {label: =Ours & 5%_b}"
    )
    assert call("sweep", "grid.yaml") == 0
    [run] = Path("runs/grid").glob("label*")
    [row] = csv.DictReader(Path("runs/grid/report/results.csv").read_text("utf-8-sig").splitlines())
    best = min(lines(run, "eval"), key=lambda line: line["loss"])
    test = json.loads((run / "summary.json").read_text())["test"]
    assert row["Case"] == "'=Ours & 5%_b"
    assert row["Best round"] == str(best["round"])
    assert row["Test accuracy"] == f"{100 * test['accuracy']:.1f} %"
    assert "\n=Ours \\& 5\\%\\_b & 1 & 4 &" in Path("runs/grid/report/results.tex").read_text()


def test_a_sweep_resumes_and_goes_on_past_a_run_that_diverges(start, tiny, capsys, one_figure):
    write_grid(tiny, "iterations: 150\nlr: [1, 0.0001]\nmu: 0.01")
    sweep = start("sweep", "grid.yaml", "--output-dir=out", "--eval-iterations=50")
    wait_until(lambda: lines("out/lr=0.0001", "round"))
    sweep.send_signal(signal.SIGINT)
    assert "To resume: zo-fed sweep grid.yaml --output-dir=out" in finish(sweep, 1)
    before = [lines(f"out/lr={rate}", "round") for rate in (1, 0.0001)]
    assert call("report", "out") == 0
    assert [row[3] for row in Page("report/index.html").rows if row[0].startswith("out/")] == [
        *("interrupted", "diverged")
    ]

    assert call("sweep", "grid.yaml", "--output-dir=out", "--eval-iterations=50") == 0
    assert "0 (1 more diverged)" in capsys.readouterr().out
    assert lines("out/lr=1", "round") == before[0]
    after = lines("out/lr=0.0001", "round")
    assert (after[: len(before[1])], len(after)) == (before[1], 150)
    assert call("sweep", "grid.yaml", "--output-dir=out", "--mu=0.02") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("metod: [rge]", "unknown option metod; did you mean method?"),
        ("method: [rge, fsat]", "did you mean fast? (in method=fsat)"),
        ("method: [rge, fast]\nlora: true", "do not go together"),
        ("seed: []", "a list of some"),
        ("seed: [[1]]", "a list of some"),
        ("seed: 1\nseed: 2", "line 2 repeats seed"),
        ("num-pert: 1\nnum_pert: 2", "given twice"),
        ("cases: [1]", "should be a list of"),
        ("cases: [{label: a, seed: 1}, {label: a, mu: 0.1}]", "two cases have the label a"),
        ("output-dir: [a, b]", "one output-dir"),
        ("data-dir: [., absent]", "is not a folder"),
        (f"seed: &many {list(range(999))}\nnum-pert: *many\nrank: *many", "over 10,000 runs"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_grid_is_refused_before_any_run(text, message, capsys):
    Path("grid.yaml").write_text(text)
    assert call("sweep", "grid.yaml") == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_each_run_has_a_folder_of_its_own_within_the_sweeps():
    Path("grid.yaml").write_text("trainable: [../a, .._a, A, a]\nseed: [1, 2]\nmu: [0.1, 0.2]")
    names, _ = read_grid(Path("grid.yaml"), {"seed": "7"})
    assert len({name.lower() for name in names}) == 8
    assert all("/" not in name and "seed=7" in name for name in names)


def test_a_live_run_is_reported_and_users_text_stays_text(start, flags, simulated, one_figure):
    text, name = r"{sentence} <script>a</script> $\oops$ &amp;", "<b>run&"
    live = start(
        "simulate", *flags, "--iterations=99999", "--lr=0", "--prompt", text, "--output-dir", name
    )
    wait_until(lambda: lines(name, "round"))
    assert call("report", name, simulated) == 0
    assert live.poll() is None
    page = Page("report/index.html")
    assert not page.tags & {"script", "b"}
    assert [name, f"prompt={text}", "365", "running"] in [row[:4] for row in page.rows]

    rounds = lines(simulated, "round")
    for client_id in range(3):
        times = [
            r["client_seconds"][r["clients"].index(client_id)]
            for r in rounds
            if client_id in r["clients"]
        ]
        row = [str(client_id), str(len(times)), f"{len(times) / 8:.0%}", f"{np.mean(times):.3g}"]
        assert row in page.rows
    assert all(0 < sum(line["client_seconds"]) < 1.01 * line["seconds"] for line in rounds)


def test_a_report_takes_stored_runs_and_replaces_only_its_own_page(capsys, one_figure):
    stored = shutil.copytree(Path(__file__).parent / "stored_runs/format-1", "stored")
    assert call("report", stored) == call("report", f"{stored}/rge") == 0
    Path("index.html").write_text("mine")
    assert call("report", stored, "--out=.") == call("report", "absent") == 2
    assert Path("index.html").read_text() == "mine"
    assert "absent is not a run folder" in capsys.readouterr().err


def test_tensorboard_reads_each_round_once_after_a_resume(flags):
    assert call("simulate", *flags, "--iterations=3", "--output-dir=run") == 0
    for rounds in (5, 8):
        assert (
            call("simulate", f"--iterations={rounds}", "--output-dir=run", "--log-to-tensorboard")
            == 0
        )
    events = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
    for tag, event, key in (("train/loss", "round", "loss"), ("eval/accuracy", "eval", "accuracy")):
        expected = [(line["round"], pytest.approx(line[key])) for line in lines("run", event)]
        assert [(scalar.step, scalar.value) for scalar in events.Scalars(tag)] == expected


def test_a_long_wait_says_how_far_it_is_and_a_short_one_nothing(monkeypatch, capsys):
    logs.log_to_screen()
    with waits.waiting("Quick"):
        pass
    monkeypatch.setattr(waits, "_SILENT_SECONDS", 0.2)
    with waits.counting("Slow", "abc", "letter") as letters:
        next(letters), next(letters)
        time.sleep(1)
    out, err = capsys.readouterr()
    assert (out, re.sub(r"\d+ s", "N s", err)) == ("", "Slow: letter 2 of 3, N s\n")


def test_a_download_is_measured_whichever_process_makes_it(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (blobs := tmp_path / "models--a--b/blobs").mkdir(parents=True)
    for name in ("new.incomplete", "abandoned.incomplete", "whole"):
        (blobs / name).write_bytes(bytes(3_000_000))
    os.utime(blobs / "abandoned.incomplete", (0, 0))
    assert waits.downloading() == "3 MB downloaded"


def test_a_terminal_shows_the_childrens_loading_and_the_rounds_in_place(flags):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "zo_fed", "run", *flags, "--num-clients=2"]
    terminal = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=terminal) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while True:
                shown += os.read(ours, 2**16)
    os.close(ours)
    assert process.returncode == 0
    assert re.search(rb"Loading the model and the data: \d+ s \(client \d\)", shown)
    assert b"round 0/8" in shown
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l")  # the cursor is back


def test_a_handler_on_the_root_logger_gets_no_records(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])  # as absl leaves it
    logs.log_to_screen()
    waits.log.debug("for the log file alone")
    assert capsys.readouterr() == ("", "")


def test_curves_of_several_methods_are_labelled_by_method(tiny):
    write_grid(tiny, "iterations: 1")
    for method in ("fast", "rge", "fedavg"):
        options = "--config=grid.yaml", f"--method={method}", f"--output-dir={method}"
        assert call("simulate", *options) == 0
    groups = grouped([read_record(Path(method)) for method in ("fast", "rge", "fedavg")])
    assert [group.label for group in groups] == ["method=fast", "method=rge", "method=fedavg"]
