"""The LXC image, booted, with its service as the master of participants on the host."""

import pytest

from tests.commands import losses, wait_until
from tests.deploy.shell import DEPLOY, all_succeed, run, succeeds

pytestmark = [pytest.mark.deploy, pytest.mark.needs("distrobuilder", "lxc-start")]


@pytest.mark.timeout(1800)
def test_the_service_serves_a_run_through_a_reboot(spawn, simulated, tmp_path):
    folder = tmp_path / "lxc"
    container = "--name=zo-fed-master", f"--lxcpath={folder}"
    up = DEPLOY / "lxc/up", folder, simulated / "config.yaml"
    try:
        run(*up)
        wait_until((folder / "run/.address").exists)
        assert (folder / "run/ledger.sqlite").stat().st_uid == 10001
        run("lxc-stop", *container, "--kill")
        run(*up)

        pid = run("lxc-info", *container, "--pid", "--no-humanize").strip()
        beside = "nsenter", f"--net=/proc/{pid}/ns/net", "zo-fed"
        roles = [("client", f"client-{place}") for place in range(3)] + [("eval", "evaluator")]
        all_succeed(*[spawn(*beside, c, f"--credentials={folder}/keys/{k}") for c, k in roles])
        assert losses(folder / "run") == pytest.approx(losses(simulated), abs=1e-4)
    finally:
        succeeds("lxc-stop", *container, "--kill")
