import subprocess

from tests.commands import ROOT

DEPLOY = ROOT / "deploy"


def run(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def succeeds(*command):
    return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0


def all_succeed(*processes):
    for process in processes:
        assert process.wait(200) == 0, process.output()
