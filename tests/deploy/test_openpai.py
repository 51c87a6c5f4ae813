"""OpenPAI's schema checks little, so a job's commands run here with the variables that it sets."""

import os
import re

import pytest
import yaml

from tests.commands import free_port, lines, losses
from tests.deploy.shell import DEPLOY, all_succeed
from zo_fed.cli import _parse
from zo_fed.config.sources import read_options


def job(name):
    return yaml.safe_load((DEPLOY / f"openpai/{name}.yaml").read_text())


@pytest.mark.parametrize("name", ["sst2", "cifar10"])
def test_the_jobs_differ_only_in_their_parameters(name):
    own = job(name)
    assert own | {"name": 0, "parameters": 0} == job("sst2") | {"name": 0, "parameters": 0}
    given, _ = read_options(_parse(["master", *own["parameters"]["options"].split()]).flags)
    spec = given.resolve(separate=True)
    assert (spec.dataset, spec.model_dtype) == (name, "float16")


@pytest.mark.deploy
def test_a_jobs_commands_complete_a_run(spawn, flags, simulated, tmp_path):
    parameters = {"folder": str(tmp_path / "storage/run"), "options": " ".join(flags)}
    parameters["state"] = str(tmp_path / "storage/state")
    roles, started = job("sst2")["taskRoles"], []
    shared = {
        "PAI_HOST_IP_master_0": "127.0.0.1",
        "PAI_PORT_LIST_master_0_grpc": str(free_port()),
        **{f"PAI_TASK_ROLE_TASK_COUNT_{name}": str(r["instances"]) for name, r in roles.items()},
    }
    for role in reversed(roles.values()):
        script = "\n".join(role["commands"])
        script = re.sub(r"<% \$parameters\.(\w+) %>", lambda found: parameters[found[1]], script)
        for index in range(role["instances"]):
            own = {"PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX": str(index), "ZO_FED_DEVICE": "cpu"}
            started.append(spawn("bash", "-euc", script, env=os.environ | shared | own))
    all_succeed(*started)
    assert losses(tmp_path / "storage/run/run") == pytest.approx(losses(simulated), abs=1e-4)
    assert len(lines(tmp_path / "storage/run/run", "round")) == 8
    assert len(list(tmp_path.glob("storage/run/clients/logs/client-*"))) == 3
