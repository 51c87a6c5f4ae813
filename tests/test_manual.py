"""The manual's commands and snippets run, on a tiny model and made-up files; its links lead on."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, call, lines
from tests.samples import write_idx
from zo_fed.commands import COMMANDS
from zo_fed.config.flags import all_fields
from zo_fed.config.grid import read_grid
from zo_fed.config.section import flag

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SCRIPTS = {"run_grpc": "run", "grpc_server": "master", "grpc_client": "client"}
SCRIPTS["grpc_eval_client"] = "eval"
ROLES = ("master", "client", "eval")
# These need a scheduler or containers. tests/deploy runs the files that they name.
ELSEWHERE = ("docker", "deploy/", "kubectl", "sbatch", "sudo", "torchrun", "accelerate")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def each_page_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def commands(block):
    """Each as its words, with `zo-fed COMMAND` for a root script."""
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[0] == "python" and (script := SCRIPTS.get(words[1].removesuffix(".py"))):
            words = ["zo-fed", script, *words[2:]]
        yield from [words] * (3 if "# three times" in line else 1)


@pytest.fixture
def checkout(one_figure):
    """A folder like the checkout, with the files that the manual's reader is said to have."""
    for name in ("configs", "examples"):
        Path(name).symlink_to(ROOT / name)
    write_idx("t10k", 50)
    for name, header in {"sst2": "sentence,label", "reviews": "text,mood"}.items():
        labels = ("0", "1") if name == "sst2" else ("neg", "pos")
        rows = [header, *(f"a film of {n} parts,{labels[n % 2]}" for n in range(12))]
        for folder in (name, *(f"{name}-{client_id}" for client_id in range(2))):
            Path(folder).mkdir()
            for split in ("train", "val"):
                Path(folder, f"{split}.csv").write_text("\n".join(rows))
    tickets = "text,category\n" + "".join(
        f"ticket {n},{('card', 'refund')[n % 2]}\n" for n in range(20)
    )
    Path("tickets.csv").write_text(tickets)
    Path("new.csv").write_text("text\nwhere is my card\n")
    for site in range(3):
        Path(f"tickets-{site}").mkdir()
        Path(f"tickets-{site}/train.csv").write_text(tickets)


def shrunk(words, tiny):
    """The command on this machine, in a few rounds, with local files in place of the Hub's."""
    typed = " ".join(words)
    words = [word.replace("master.example.org", "localhost") for word in words[1:]]
    words = [word.replace("0.0.0.0", "127.0.0.1") for word in words]
    if words[0] in ("run", "simulate", "master", "sweep"):
        words += ["--iterations=2", *([] if "mnist" in typed else [f"--large-model={tiny}"])]
    if words[0] in ("run", "simulate", "sweep", *ROLES):
        words += ["--device=cpu", "--threads=1"]
        if not re.search(r"--data-dir|demo\b|sweep|rings|custom", typed):
            words += ["--data-dir=data" if "mnist" in typed else "--data-dir=sst2"]
    return words


def check_benchmark(words, monkeypatch, capsys):
    """They take hours. Each must import, and take the flags that it is given."""
    if "argparse" not in (ROOT / f"{words[2].replace('.', '/')}.py").read_text():
        assert not words[3:]
        runpy.run_module(words[2])
        return
    monkeypatch.setattr(sys, "argv", [words[2], "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(words[2], run_name="__main__")
    offered = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert {word for word in words if word.startswith("--")} <= offered


@pytest.mark.filterwarnings("ignore:.* found in sys.modules")
@each_page_with("(?:sh|python)")
def test_a_pages_commands_and_snippets_run(page, checkout, roles, reader, monkeypatch, capsys):
    started = []
    for words in (words for block in blocks(page, "sh") for words in commands(block)):
        if words[0] == "zo-fed" and words[1] in ROLES:
            started.append(roles.start(*shrunk(words, reader)))
            continue
        while started:
            started.pop().finish()
        if words[0] == "zo-fed":
            assert call(*shrunk(words, reader)) == 0, capsys.readouterr().err
        elif words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[:2] == ["python", "-m"]:
            check_benchmark(words, monkeypatch, capsys)
        else:
            assert words[0].startswith(ELSEWHERE)
            named = [word for word in words if word.startswith(("deploy/", "configs/"))]
            assert all((ROOT / word).exists() for word in named)
    for role in started:
        role.finish()
    for summary in Path("runs").rglob("summary.json"):
        assert len(lines(summary.parent, "round")) == 2
    for snippet in blocks(page, "python"):
        monkeypatch.setenv("ZO_FED_LARGE_MODEL", reader)
        exec(snippet.replace("distilbert/distilgpt2", reader), {})


@each_page_with("yaml")
def test_a_pages_configs_are_valid(page):
    for block in blocks(page, "yaml"):
        Path("config.yaml").write_text(block)
        assert read_grid(Path("config.yaml"), {})[0]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_flags_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text := page.read_text()):
        assert (target := page.parent / file if file else page).exists()
        assert not anchor or anchor in anchors(target)
    known = {flag(prefix + name) for name in all_fields() for prefix in ("", "no_")}
    known |= {"--help", *(name for command in COMMANDS.values() for name in command.arguments)}
    # These name those of other programs, or of earlier releases, too.
    if page.name not in (
        "decomfl.md",
        "deployment.md",
        "leaderboard.md",
        "scaling.md",
        "CHANGELOG.md",
    ):
        assert {word.replace("_", "-") for word in re.findall(r"`(--[\w-]+)", text)} <= known


def test_help_shows_a_dozen_options_first_and_every_other_one_once(capsys):
    assert call("run", "--help") == 0
    _, first, *topics = re.split(r"^(?!options:|usage:)\S.*:$", capsys.readouterr().out, flags=re.M)
    common, rest = (re.findall(r"^  (--[\w-]+)", text, re.M) for text in (first, "".join(topics)))
    assert len(common) <= 12
    assert {"--dataset", "--large-model", "--method"} < {*common}
    assert sorted(common + rest) == sorted(map(flag, all_fields()))


def test_the_readme_and_the_site_list_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    navigation = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert listed == {f"docs/{name}" for name in navigation}


def test_the_options_page_is_the_one_that_their_definitions_give():
    written = subprocess.check_output([sys.executable, ROOT / "docs/options.py"], text=True)
    assert written == (ROOT / "docs/options.md").read_text(), "run: make options"
