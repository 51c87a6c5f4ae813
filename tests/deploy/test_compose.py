"""The images and the stack, on whichever engine `docker` reaches."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.commands import ROOT, lines, wait_until
from tests.deploy.shell import DEPLOY, run, succeeds

pytestmark = [pytest.mark.deploy, pytest.mark.needs("docker"), pytest.mark.timeout(1800)]

COMPOSE = shlex.split(os.environ.get("COMPOSE", "docker compose"))
PROJECT = "zo-fed-check"


def inspect(name):
    return json.loads(run("docker", "inspect", name))[0]


def compose(*arguments):
    return run(*COMPOSE, "--project-name", PROJECT, *arguments, cwd=DEPLOY / "compose")


@pytest.fixture(scope="module", autouse=True)
def _images():
    run("make", "images", cwd=ROOT)


@pytest.mark.parametrize("image", ["zo-fed", "zo-fed-master"])
def test_an_image_is_labelled_not_root_and_has_torch_unless_slim(image):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    assert inspect(image)["Config"]["Labels"]["org.opencontainers.image.revision"] == commit
    within = "docker", "run", "--rm", "--network=none"
    assert run(*within, "--entrypoint=id", image, "--user") == "10001\n"
    code = "import importlib.util as u; print(bool(u.find_spec('torch')))"
    assert run(*within, "--entrypoint=python", image, "-c", code) == f"{image == 'zo-fed'}\n"


@pytest.fixture
def stack(monkeypatch):
    """The demo, with its model from this machine's cache."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = Path(snapshot_download("distilbert/distilgpt2", local_files_only=True)).parents[1]
    try:
        volumes = "--volume", f"{PROJECT}_models:/cache", "--volume", f"{model.parent}:/hub:ro"
        compose("create")
        fill = f"mkdir /cache/hub && cp -rL /hub/{model.name} /cache/hub && chown -R zo-fed /cache"
        as_root = "docker", "run", "--rm", "--network=none", "--user=0", "--entrypoint=sh"
        run(*as_root, *volumes, "zo-fed-master", "-c", fill)
        compose("up", "--detach")
        yield lambda role: inspect(f"{PROJECT}-{role}-1")
    finally:
        compose("down", "--volumes", "--timeout=5")


def test_the_stack_trains_the_demo_through_a_killed_client_and_master(pretrained, stack):
    folder = Path(inspect(f"{PROJECT}_runs")["Mountpoint"], "demo")
    for role in ("client-1", "master"):
        wait_until(lambda: len(lines(folder, "round")) >= (3 if role != "master" else 8), 300)  # noqa: B023
        run("docker", "exec", stack(role)["Id"], "healthy")
        pid = stack(role)["State"]["Pid"]
        assert pid > 1
        os.kill(pid, signal.SIGKILL)  # `docker kill` would keep it down

    roles = "master", "evaluator", "client-0", "client-1", "client-2"
    wait_until((folder / "summary.json").exists, 600)
    wait_until(lambda: all(stack(role)["State"]["Status"] == "exited" for role in roles))
    assert [stack(role)["State"]["ExitCode"] for role in roles] == [0] * 5
    assert [stack(role)["RestartCount"] for role in roles] == [1, 0, 0, 1, 0]
    assert [line["round"] for line in lines(folder, "round")] == list(range(1, 21))
    first, *_, last = lines(folder, "eval")
    assert last["accuracy"] > first["accuracy"] + 0.15


def test_a_container_stops_at_once_and_says_how_to_resume():
    name = run("docker", "run", "--detach", "--network=none", "zo-fed-master").strip()
    try:
        wait_until(lambda: succeeds("docker", "exec", name, "healthy"))
        run("docker", "stop", "-t", 10, name)
        assert inspect(name)["State"]["ExitCode"] == 1  # and not 137, after ten seconds
        assert "To resume" in run("sh", "-c", f"docker logs {name} 2>&1")
    finally:
        run("docker", "rm", "--force", name)
