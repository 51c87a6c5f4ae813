import os
from contextlib import suppress
from functools import cache

import pytest
import torch

from tests import commands
from tests.models import save_reader, save_tiny
from tests.roles import Roles
from tests.specs import forget_plugins
from zo_fed.engine import hardware
from zo_fed.errors import RunError
from zo_fed.models.loading import load_model

with suppress(ImportError):  # `make gpu` runs without the development packages
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.register_profile("fuzz", deadline=None, max_examples=10_000, database=None)
    settings.load_profile("seeded")

PREFERRED, SUBSTITUTE = "facebook/opt-125m", "distilbert/distilgpt2"
# Small kernels gain nothing from more threads, and spin badly beside the tests' own processes.
torch.set_num_threads(1)
hardware._TORCH_THREADS = 1
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of them compiles the package anew


@cache
def pretrained_name():
    try:
        load_model(PREFERRED)
    except RunError:
        return SUBSTITUTE
    return PREFERRED


def pytest_report_header(config):
    if config.option.markexpr == "gpu":
        return "pretrained model: none needed"
    reason = "" if pretrained_name() == PREFERRED else f" ({PREFERRED} does not load here)"
    return f"pretrained model: {pretrained_name()}{reason}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _own_credentials(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def roles(tmp_path):
    with Roles(tmp_path) as roles:
        yield roles


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.startswith("ZO_FED_"):
            monkeypatch.delenv(name)
    yield
    torch.set_num_threads(1)
    forget_plugins()


@pytest.fixture(scope="session")
def pretrained():
    return pretrained_name()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    return save_reader(tmp_path_factory.mktemp("reader"))


@pytest.fixture(scope="session")
def flags(tiny):
    """A short run that uses every part of the update rule."""
    return [
        f"--large-model={tiny}",
        *("--dataset=demo", "--device=cpu", "--threads=1", "--iterations=8", "--eval-iterations=3"),
        *("--train-batch-size=8", "--num-pert=3", "--local-update-steps=2", "--lr=0.001"),
        *("--momentum=0.5", "--weight-decay=0.1", "--mu=0.01"),
    ]


@pytest.fixture(scope="session")
def simulated(flags, tmp_path_factory):
    """That run's folder, to be read and not changed."""
    folder = tmp_path_factory.mktemp("simulated")
    assert commands.call("simulate", *flags, "--output-dir", folder) == 0
    return folder


@pytest.fixture
def start():
    """Start processes, and end those that a failed test leaves."""
    started = []

    def start(*arguments, **options):
        started.append(commands.start(*arguments, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def one_figure(monkeypatch):
    """Drawing all twelve takes seconds."""
    from zo_fed.report.figures import plots_of

    monkeypatch.setattr("zo_fed.report.page.plots_of", lambda groups: plots_of(groups)[:1])
