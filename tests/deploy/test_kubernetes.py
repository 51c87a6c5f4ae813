"""The manifests: run as local processes, and against a real API server."""

import base64
import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from tests.commands import call, free_port, lines, wait_until
from tests.deploy.shell import DEPLOY, all_succeed, run, succeeds
from zo_fed.config.sources import read_options

MANIFESTS = DEPLOY / "kubernetes"


def rendered(folder):
    objects = yaml.safe_load_all(run("kubectl", "kustomize", folder))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def test_the_committed_options_make_a_run(monkeypatch):
    for line in (MANIFESTS / "settings/options.env").read_text().splitlines():
        monkeypatch.setenv(*line.split("="))
    assert read_options({})[0].resolve(separate=True).method == "fast"


def as_process(objects, job, index, secret, root):
    """What a kubelet would do for a pod, with its mounts below `root`. Returns its environment."""
    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    variables = {}
    for source in container["envFrom"]:
        variables |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
    known = {
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": index,
        "limits.cpu": container["resources"]["limits"]["cpu"],
    }
    for variable in container["env"]:
        [reference] = variable.get("valueFrom", {"": {}}).values()
        variables[variable["name"]] = variable.get("value") or str(known[str(*reference.values())])

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        (path := root / mount["mountPath"].lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        if claim := volumes[mount["name"]].get("persistentVolumeClaim"):
            assert ("PersistentVolumeClaim", claim["claimName"]) in objects
            (root.parent / claim["claimName"]).mkdir(exist_ok=True)
            path.symlink_to(root.parent / claim["claimName"])
        elif "emptyDir" in volumes[mount["name"]]:
            path.mkdir()
        else:
            expanded = re.sub(
                r"\$\((\w+)\)", lambda m: variables[m[1]], mount.get("subPathExpr", "")
            )
            path.write_bytes(secret[expanded or mount["subPath"]])

    def located(value):
        if ("Service", value) in objects:
            return "127.0.0.1"
        return f"{root}{value}" if value.startswith("/") else value

    assert not {"command", "args"} & container.keys()  # so it is the image's entry point
    return os.environ | {name: located(value) for name, value in variables.items()}


@pytest.mark.deploy
@pytest.mark.needs("kubectl")
@pytest.mark.parametrize("overlay", ["cpu", "simulation"])
def test_the_jobs_complete_a_run_through_a_killed_master(overlay, spawn, tiny, tmp_path):
    own = shutil.copytree(MANIFESTS, tmp_path / "manifests")
    with (options := own / "settings/options.env").open("r+") as file:
        changed = {"DATASET": "demo", "NUM_CLIENTS": 2, "NUM_PERT": 4, "ITERATIONS": 60}
        kept = [line for line in file if line.partition("=")[0][7:] not in changed]
    options.write_text("".join([*kept, *(f"ZO_FED_{k}={v}\n" for k, v in changed.items())]))
    objects = rendered(own / overlay)
    assert call("provision", "keys", "--num-clients=2") == 0
    secret = {f"{f.parent.name}.{f.name}": f.read_bytes() for f in Path("keys").glob("*/*")}

    here = {"ZO_FED_LARGE_MODEL": tiny, "ZO_FED_RPC_MASTER_PORT": str(free_port())}
    pods = {}
    for (kind, name), job in objects.items():
        for index in range(job["spec"].get("completions", 1) if kind == "Job" else 0):
            root = tmp_path / f"{name}-{index}"
            pods[root.name] = as_process(objects, job, index, secret, root) | here
    started = {name: spawn("zo-fed", env=environment) for name, environment in pods.items()}
    holder = "zo-fed-master-0" if overlay == "cpu" else "zo-fed-simulation-0"
    folder = pods[holder]["ZO_FED_OUTPUT_DIR"]
    if overlay == "cpu":
        [master] = objects["Job", "zo-fed-master"]["spec"]["template"]["spec"]["containers"]
        wait_until(lambda: "Listening" in started[holder].output())
        assert "client" in run(*master["livenessProbe"]["exec"]["command"], env=pods[holder])
        assert len(pods) == 4

    wait_until(lambda: lines(folder, "round"))
    started[holder].kill()
    assert started[holder].wait() < 0
    started[holder] = spawn("zo-fed", env=pods[holder])
    all_succeed(*started.values())
    assert [line["round"] for line in lines(folder, "round")] == list(range(1, 61))
    assert lines(folder, "eval")[-1]["round"] == 60


@pytest.mark.needs("kubectl")
@pytest.mark.parametrize("overlay", ["base-private", "cpu-private"])
def test_a_private_clients_records_outlast_its_pod(overlay, tmp_path):
    objects = rendered(MANIFESTS / overlay)
    job, secret = objects["Job", "zo-fed-clients"], defaultdict(bytes)
    first, second = (
        Path(as_process(objects, job, 0, secret, tmp_path / pod)["XDG_STATE_HOME"]) for pod in "ab"
    )
    (first / "record").touch()
    assert first != second
    assert (second / "record").exists()


@pytest.mark.needs("kubectl")
def test_pods_can_share_one_model_cache(tmp_path):
    file = shutil.copytree(MANIFESTS, tmp_path / "manifests") / "base/kustomization.yaml"
    file.write_text(file.read_text().replace("[../settings]", "[../settings, ../models]"))
    objects = rendered(file.parent)
    for name in ("clients", "evaluator"):
        job = objects["Job", f"zo-fed-{name}"]
        assert "emptyDir" not in str(job)
        as_process(objects, job, 0, defaultdict(bytes), tmp_path / name)
    (tmp_path / "clients/cache/model").touch()
    assert (tmp_path / "evaluator/cache/model").exists()


@pytest.mark.needs("kubectl")
@pytest.mark.parametrize(("option", "overlay"), [("SEED", "cpu"), ("DP_EPSILON", "cpu-private")])
def test_up_adds_the_records_to_a_private_run(option, overlay, tmp_path):
    own = shutil.copytree(MANIFESTS, tmp_path / "manifests")
    with (own / "settings/options.env").open("a") as file:
        file.write(f"ZO_FED_{option}=2\n")
    # Renders manifests, and only prints what would go to a cluster.
    (fake := tmp_path / "kubectl").write_text(
        f'#!/bin/sh\n[ "$1" != kustomize ] || exec {shutil.which("kubectl")} "$@"\necho "$@"\n'
    )
    fake.chmod(0o755)
    said = run(own / "up", "cpu", env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert said.endswith(f"--kustomize {own / overlay}\n")


@pytest.fixture
def api_server(spawn, tmp_path, monkeypatch):
    store, peers, port = (free_port() for _ in range(3))
    spawn(
        *("etcd", "--data-dir=etcd", f"--listen-peer-urls=http://127.0.0.1:{peers}"),
        *(f"--{use}-client-urls=http://127.0.0.1:{store}" for use in ("listen", "advertise")),
    )
    run("openssl", "genrsa", "-out", "accounts.key", 2048)
    Path("tokens.csv").write_text("test,test,test,system:masters\n")
    spawn(
        *("kube-apiserver", f"--etcd-servers=http://127.0.0.1:{store}", "--cert-dir=certificates"),
        *("--bind-address=127.0.0.1", f"--secure-port={port}", "--token-auth-file=tokens.csv"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--service-account-{use}-file=accounts.key" for use in ("key", "signing-key")),
        "--service-account-issuer=test",
    )
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    server = f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify"
    run("kubectl", "config", "set-cluster", "test", *server)
    run("kubectl", "config", "set-credentials", "test", "--token=test")
    run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=test")
    run("kubectl", "config", "use-context", "test")
    wait_until(lambda: succeeds("kubectl", "get", "namespace", "default"))


@pytest.mark.deploy
@pytest.mark.needs("kubectl", "etcd", "kube-apiserver", "openssl")
def test_an_api_server_takes_the_manifests_as_restricted_pods(api_server, tmp_path):
    def keys():
        secret = yaml.safe_load(run("kubectl", "get", "secret", "zo-fed-keys", "--output=yaml"))
        return {name: base64.b64decode(content) for name, content in secret["data"].items()}

    run("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    run(MANIFESTS / "up")
    first = keys()
    for overlay in ("base", "cpu", "simulation"):
        if overlay == "cpu":
            run(MANIFESTS / "up", overlay)
        strictly = "--validate=strict", "--warnings-as-errors"
        run("kubectl", "apply", *strictly, "--kustomize", MANIFESTS / overlay)
    assert keys() == first
    assert not any("authority" in name for name in first)

    objects = rendered(MANIFESTS / "base")
    as_process(objects, objects["Job", "zo-fed-clients"], 2, first, tmp_path / "pod")
    assert (tmp_path / "pod/keys/tls.key").read_bytes() == first["client-2.tls.key"]
    mistyped = shutil.copytree(MANIFESTS, tmp_path / "mistyped") / "simulation/job.yaml"
    mistyped.write_text(mistyped.read_text().replace("volumeMounts", "volumeMount"))
    assert not succeeds("kubectl", "apply", *strictly, "--kustomize", mistyped.parent)
