"""The batch script, on a Slurm of two nodes that are both this machine."""

import socket
from pathlib import Path

import pytest

from tests.commands import free_port, lines, losses, wait_until
from tests.deploy.shell import DEPLOY, run

pytestmark = [pytest.mark.deploy, pytest.mark.needs("slurmctld", "slurmd", "sbatch", "munged")]


@pytest.fixture
def cluster(spawn, tmp_path, monkeypatch):
    host = socket.gethostname().partition(".")[0]
    nodes = [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2"
        for name in ("one", "two")
    ]
    settings = f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        AuthInfo=socket={tmp_path}/munge
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool-%n
        SlurmctldPidFile={tmp_path}/controller.pid
        SlurmdPidFile={tmp_path}/%n.pid
        SlurmdParameters=config_overrides
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        MpiDefault=none
        PartitionName=all Nodes=ALL Default=YES
    """
    Path("slurm.conf").write_text("\n".join([*nodes, *map(str.strip, settings.splitlines())]))
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    run("mungekey", "--keyfile=munge.key")
    own = (f"--{file}-file={tmp_path}/munge.{file}" for file in ("key", "pid", "seed"))
    spawn("munged", "--foreground", "--force", f"--socket={tmp_path}/munge", *own)
    wait_until(Path("munge").exists)
    spawn("slurmctld", "-D")
    for name in ("one", "two"):
        spawn("slurmd", "-D", "-N", name)
    wait_until(lambda: run("sinfo", "--noheader", "--format=%D %t") == "2 idle\n", 60)
    yield
    run("scancel", "--partition=all")


def test_the_script_completes_on_two_nodes_and_resumes(cluster, flags, simulated):
    script = "--wait", "--nodes=2", "--ntasks=4", DEPLOY / "slurm/zo-fed.sbatch", "run", *flags
    run("sbatch", *script, "--iterations=3")
    run("sbatch", *script)
    assert "resuming after round 3" in Path("slurm-2.out").read_text()
    assert losses("run") == pytest.approx(losses(simulated), abs=1e-4)
    assert "NodeList=one,two" in run("scontrol", "show", "job", 2)

    with pytest.raises(AssertionError):
        run("sbatch", *script, "--iterations=9", "--data-dir=.")
    assert "train" in Path("slurm-3.out").read_text()
    assert len(lines("run", "round")) == 8
