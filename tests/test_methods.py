"""One suite for every method, the examples' too. Each is simulated once, on the tiny model."""

import csv
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.commands import ROOT, call, lines, losses
from tests.roles import FIRED, Fault, kill
from tests.specs import forget_plugins, replayed, spec_of, stored_spec
from zo_fed.methods import Plan
from zo_fed.methods.method import WeightMethod
from zo_fed.methods.table import METHODS

BUILT_IN = list(METHODS)
EXAMPLES = {
    "sega": f"{ROOT}/examples/variance_reduction.py",
    "evolution": f"{ROOT}/examples/evolution.py",
}
OWN_OPTIONS = {
    # Quantising turns a difference in the last bit into one of a whole level.
    "fast": ["--compression=none"],
    # A round of the paper's 200 local steps would take most of the suite's time.
    "fedkseed": ["--local-update-steps=4", "--train-batch-size=4", "--seed-sampling=pro"],
}
LOCAL = ["--device=cpu", "--threads=1"]
ROUNDS = 12
# Lopsided, so that a few rounds have something to learn.
ROWS = [
    ("Their house wine is practically vinegar.", 0),
    ("Our cycling holiday was superbly organised.", 1),
    *((f"The {thing} was good.", 1) for thing in ("coffee", "holiday", "wine", "house")),
] * 2


@pytest.fixture(scope="module", params=[*BUILT_IN, *EXAMPLES])
def run(request, tiny, tmp_path_factory):
    """A simulation without --lr. Its plugin is no longer registered when a test begins."""
    method, folder = request.param, tmp_path_factory.mktemp("method")
    for split in ("train", "validation"):
        with (folder / f"{split}.csv").open("w") as file:
            csv.writer(file).writerows([("sentence", "label"), *ROWS])
    local = [*LOCAL, f"--data-dir={folder}"]
    if method in EXAMPLES:
        local.append(f"--plugin={EXAMPLES[method]}")
    options = [f"--method={method}", f"--large-model={tiny}", "--dataset=sst2", "--num-clients=2"]
    options += [f"--iterations={ROUNDS}", "--eval-iterations=4", *OWN_OPTIONS.get(method, [])]
    assert call("simulate", *options, *local, "--output-dir", folder / "run") == 0
    sends_weights = issubclass(METHODS[method], WeightMethod)
    forget_plugins()
    return SimpleNamespace(
        method=method,
        folder=folder / "run",
        options=[*options, *local],
        local=local,
        sends_weights=sends_weights,
    )


def test_it_lowers_the_loss_without_a_given_rate(run):
    first, *_, last = lines(run.folder, "eval")
    assert last["loss"] < first["loss"] - 0.005


def test_a_broken_run_equals_the_simulation(run, roles, capsys):
    """Over gRPC, with a killed client and then a killed master, wherever the method allows it."""
    master = [*run.options, "--output-dir=run"]
    if run.sends_weights:
        assert call("master", *master) != 0
        assert "use `zo-fed simulate`" in capsys.readouterr().err
        first = roles.start("simulate", *master, fault=Fault(8, kill))
        assert FIRED in first.finish(-signal.SIGKILL)
        assert call("simulate", *master) == 0
    else:
        clients = [[*run.local, f"--client-id={id}", f"--output-dir={id}"] for id in (0, 1)]
        first = roles.start("master", *master, "--min-clients=2", fault=Fault(8, kill))
        victim = roles.start("client", *clients[0], fault=Fault(3, kill))
        others = [roles.start("client", *clients[1]), roles.start("eval", *run.local)]
        assert FIRED in victim.finish(-signal.SIGKILL)
        others.append(roles.start("client", *clients[0]))  # which joins late, from the base weights
        assert FIRED in first.finish(-signal.SIGKILL)
        roles.start("master", *master, "--min-clients=2").finish()
        for role in others:
            assert "Rebuilding" not in role.finish()
        ledgers = replayed("run").weights.exact
        for role in others:
            round, weights = role.replica()
            assert round == ROUNDS
            torch.testing.assert_close(weights, ledgers, atol=1e-5, rtol=0)

    assert losses("run") == pytest.approx(losses(run.folder), abs=1e-3)
    base, broken, unbroken = (
        torch.cat([weight.flatten() for weight in replayed(*where).weights.exact.values()])
        for where in ((run.folder, 0), ("run",), (run.folder,))
    )
    assert (broken - unbroken).norm() < 0.02 * (unbroken - base).norm()


def test_its_export_scores_what_the_evaluator_did_and_needs_no_plugin(run):
    assert (run.method in METHODS) == (run.method in BUILT_IN)
    assert call("export", run.folder, "exported", *LOCAL) == 0
    model = AutoModelForCausalLM.from_pretrained("exported")
    tokenizer = AutoTokenizer.from_pretrained("exported")
    answers = tokenizer.convert_tokens_to_ids(["bad", "good"])
    prompts = [torch.tensor([tokenizer.encode(f"{sentence} It was")]) for sentence, _ in ROWS]
    logits = torch.stack([model(prompt).logits[0, -1, answers] for prompt in prompts])
    loss = cross_entropy(logits, torch.tensor([label for _, label in ROWS]))
    assert loss.item() == pytest.approx(lines(run.folder, "eval")[-1]["loss"], abs=1e-5)


@pytest.fixture(scope="module")
def other_run(tiny, tmp_path_factory):
    """A report names what differs among its runs, so each needs one of another method."""
    folders = {}
    for method in BUILT_IN[:2]:
        folders[method] = tmp_path_factory.mktemp("other")
        options = [f"--method={method}", f"--large-model={tiny}", "--dataset=demo", *LOCAL]
        options += ["--iterations=1", "--eval-iterations=0", "--lr=0.001"]
        assert call("simulate", *options, "--output-dir", folders[method]) == 0
    return lambda method: next(folder for name, folder in folders.items() if name != method)


def test_a_report_names_it(run, other_run, monkeypatch):
    monkeypatch.setattr("zo_fed.report.page.plots_of", lambda groups: [])
    assert call("report", run.folder, other_run(run.method), "--out=report") == 0
    loss = lines(run.folder, "eval")[-1]["loss"]
    rows = Path("report/index.html").read_text().split("<tr")
    assert any(f"method={run.method}" in row and f"{loss:.3f}" in row for row in rows)


def test_the_examples_import_without_torch():
    load = "; ".join(f"runpy.run_path({file!r})" for file in EXAMPLES.values())
    check = f"import runpy, sys; {load}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_the_evolution_examples_command_raises_its_reward_on_generated_text(tiny):
    opening = runpy.run_path(EXAMPLES["evolution"])["__doc__"].split("\n\n")[0]
    words = shlex.split(re.sub(r"(examples|zo_fed)/", rf"{ROOT}/\1/", opening.replace("\\\n", "")))
    # The tiny model's loss is far flatter than a pretrained one's, so it needs a wider population.
    own = [f"--large-model={tiny}", "--mu=0.03", "--iterations=25", "--output-dir=run", *LOCAL]
    assert call("simulate", *words[2:], *own) == 0
    assert stored_spec("run").objective == "echo"
    first, last = lines("run", "eval")
    assert last["reward"] > first["reward"] + 0.01


def test_segas_report_is_unbiased_and_its_memory_removes_the_variance():
    runpy.run_path(EXAMPLES["sega"])
    method, slopes = spec_of(method="sega", pool_rounds=10**4).new_method(), np.arange(1.0, 11)

    def report(round, memory):
        client = SimpleNamespace(memory=memory, probe=lambda d: (None, slopes[d.indices, None]))
        return method.measure(client, Plan(round, 0))[0]

    stale = {"pool": "pool/0", "slopes": -slopes}
    forgetful = np.array([report(r, stale | {"slopes": -slopes}) for r in range(1, 2000)])
    assert forgetful.mean(axis=0) == pytest.approx(slopes, rel=0.15)
    assert (forgetful.std(axis=0) > slopes).all()
    assert [report(round, stale) for round in range(1, 20)][-1] == pytest.approx(slopes)


def test_no_source_file_outside_methods_names_a_method():
    # "fast" is also an adjective, so it counts only as a value. rge-forward is an estimator.
    names = [name.replace("-", "[-_ ]?") for name in BUILT_IN if name != "fast"]
    word = rf"(?<![a-z])({'|'.join(names)})(?![a-z]|-forward|-central)"
    named = re.compile(rf"{word}|[\"'`]fast[\"'`]|method[= .]fast|methods\.fast", re.I)
    assert all(named.search(f'if spec.method == "{name}":') for name in BUILT_IN)
    package = ROOT / "zo_fed"
    files = {*package.rglob("*.py"), *package.rglob("*.proto")} - {*package.glob("methods/*")}
    found = [
        f"{file}:{number}: {line}"
        for file in sorted(files)
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if named.search(line)
    ]
    assert len(files) > 100
    assert not found


def test_the_tutorial_shows_the_example_as_it_is():
    assert Path(EXAMPLES["sega"]).read_text() in (ROOT / "docs/new-method.md").read_text()


def test_terms_outside_a_step_are_explained(tiny, capsys):
    flat = Path(EXAMPLES["sega"]).read_text().replace("[[Terms", "[Terms").replace("))]]", "))]")
    Path("flat.py").write_text(flat)
    options = ["--plugin=flat.py", "--method=sega", "--dataset=demo", f"--large-model={tiny}"]
    assert call("simulate", *options, "--lr=0.001", "--eval-iterations=0", *LOCAL) == 2
    assert "such as [[terms]]" in capsys.readouterr().err
