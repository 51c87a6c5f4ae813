"""Who can reach a run, and what a master can make a participant do."""

import json
import os
import shutil
import stat
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.commands import call, lines
from tests.specs import entry_of, spec_of
from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.errors import RunError
from zo_fed.participant.session import Participant
from zo_fed.protocol import (
    Down,
    Goodbye,
    Hello,
    Instruction,
    StatusRequest,
    Up,
    Welcome,
)
from zo_fed.protocol.federation_pb2_grpc import FederationStub
from zo_fed.rpc import server, settings
from zo_fed.rpc.channel import open_channel
from zo_fed.rpc.credentials import find_credentials

ALONE = ["--num-clients=1", "--num-sample-clients=1", "--eval-iterations=0", "--output-dir=run"]


def channel_to(roles, **local):
    local = Local(rpc_master_port=roles.port, **local)
    return open_channel(local, find_credentials(local, "master"))


def assert_shut_out(channel):
    with channel:
        for attempt in (
            lambda: FederationStub(channel).Status(StatusRequest(), timeout=10),
            lambda: next(FederationStub(channel).Join(iter([Up(hello=Hello(options="{}"))]))),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                attempt()
            assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_by_default_a_run_is_its_users_alone(roles, flags, monkeypatch, capsys, tmp_path):
    Path("run").mkdir(0o755)
    master, port = roles.start("master", *flags, *ALONE), f"--rpc_master_port={roles.port}"
    master.says("Waiting for client 0")
    own = find_credentials(Local(), "master")
    with monkeypatch.context() as stranger:
        stranger.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
        theirs = find_credentials(Local(), "master")
        assert call("client", port) == call("status", port) == 2
        assert capsys.readouterr().err.count("belongs to another user or federation") == 2
    assert_shut_out(channel_to(roles, insecure=True))
    for pair in ((), (theirs.key, theirs.certificate)):  # and they do not check whom they reach
        secured = grpc.ssl_channel_credentials(own.authority, *pair)
        options = settings.channel_options("127.0.0.1")
        assert_shut_out(grpc.secure_channel(f"127.0.0.1:{roles.port}", secured, options))

    assert call("client", port) == 0
    master.finish()
    for path in [*Path("run").iterdir(), Path(os.environ["XDG_STATE_HOME"], "zo-fed/credentials")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_keys_that_others_can_read_are_not_used(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    find_credentials(Local(), "master")
    (tmp_path / "zo-fed/credentials").chmod(0o755)
    assert call("master") == 2
    assert "other users can reach the keys" in capsys.readouterr().err


def test_certificates_fix_role_and_id_and_leave_no_secret(roles, flags, capsys):
    assert call("provision", "keys", "--num-clients=3") == call("provision", "others") == 0
    assert call("provision", "keys") == 2
    assert call("master", "--credentials=keys/client-0") == 2
    assert "these are for client-0, not for the master" in capsys.readouterr().err
    two = ["--num-clients=2", "--output-dir=run", "--credentials=keys/master"]
    master = roles.start("master", *flags, *two)
    shutil.copytree("keys/client-0", "mixed")
    shutil.copy("keys/client-1/tls.key", "mixed")
    for arguments, message in [
        ("client --credentials=others/client-0", "belongs to another user or federation"),
        ("client --credentials=keys/client-0 --client-id=1", "its credentials are for 0"),
        ("client --credentials=keys/client-2", "the run's are 0 to 1"),
        ("client --credentials=keys/evaluator", "are the evaluator's"),
        ("client --credentials=keys/master", "are not a participant's"),
        ("eval --credentials=keys/client-1", "are client 1's"),
        ("client --credentials=mixed", "damaged or mismatched"),
    ]:
        assert call(*arguments.split(), f"--rpc_master_port={roles.port}") == 2
        assert message in capsys.readouterr().err

    second = roles.start("client", "--credentials=keys/client-1", "--output-dir=second")
    second.says("Ready")
    first = roles.start("client", "--credentials=keys", "--client-id=0")
    for role in (roles.start("eval", "--credentials=keys/evaluator"), first, second, master):
        role.finish()
    assert Path("second/logs/client-1.log").exists()
    assert len(lines("run", "round")) == 8
    secrets = [key.read_bytes().splitlines()[2] for key in Path("keys").glob("*/tls.key")]
    written = [path for path in (*Path("run").rglob("*"), *Path().glob("*.log")) if path.is_file()]
    assert len(secrets) == 5
    assert not any(secret in path.read_bytes() for secret in secrets for path in written)


def test_a_client_cannot_pose_as_the_master(roles):
    assert call("provision", "keys") == 0
    own = find_credentials(Local(credentials="keys/client-1"), "")
    impostor = grpc.server(None)
    secured = grpc.ssl_server_credentials([(own.key, own.certificate)])
    impostor.add_secure_port(f"127.0.0.1:{roles.port}", secured)
    impostor.start()
    try:
        output = roles.start("client", "--credentials=keys/client-0", "--connect-timeout=5").finish(
            2
        )
    finally:
        impostor.stop(0)
    assert "belongs to another user or federation" in output


def test_plaintext_takes_the_flag_on_both_sides(roles, flags):
    master = roles.start("master", *flags, *ALONE, "--insecure")
    assert "every role needs that" in roles.start("client").finish(2)
    roles.start("client", "--insecure").finish()
    master.finish()


def test_a_second_client_with_one_id_is_refused(roles, flags):
    roles.start("master", *flags, "--output-dir=run")
    roles.start("client", "--client-id=1").says("Ready")
    twin = roles.start("client", "--client-id=1", "--connect-timeout=1")
    assert "refused by the master: the run already has a client 1" in twin.finish(2)


def impatient():
    server.HELLO_SECONDS = 0.5


def test_the_master_is_healthy_through_mute_malformed_and_oversized_streams(roles, flags):
    master = roles.start("master", *flags, *ALONE, prepare=impatient)
    master.says("Waiting for client 0")
    hello = Up(hello=Hello(options="{}")).SerializeToString()
    with channel_to(roles) as channel:
        join = channel.stream_stream(f"/{server.SERVICE}/Join", None, Down.FromString)

        def last_answer(*messages):
            outbox = SimpleQueue()
            for message in messages:
                outbox.put(message)
            try:
                return list(join(iter(outbox.get, None), timeout=60))[-1].goodbye
            finally:
                outbox.put(None)

        assert last_answer() == Goodbye(cause=Goodbye.LATER, reason="it said no hello")
        assert "malformed" in last_answer(hello, b"\xff\xff\xff").reason
        assert "out of turn" in last_answer(*[hello] * 1000).reason
        assert (
            "over the limit"
            in last_answer(Up(hello=Hello(options=" " * 10**5)).SerializeToString()).reason
        )
        with pytest.raises(grpc.RpcError) as caught:
            last_answer(hello, bytes(3 * 2**20))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        for service in ("", server.SERVICE):
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request)
            assert answer.status == health_pb2.HealthCheckResponse.SERVING
    roles.start("client").finish()
    assert master.finish().count("Refused") == 4


def welcomed(tiny, **changes):
    spec = spec_of(large_model=tiny, dataset="demo", num_pert=2, lr=0.1)
    participant = Participant(Given(), Local(device="cpu"), measures=True, scores=False)
    text = json.dumps(spec.values() | changes)
    participant.handle(Down(welcome=Welcome(spec=text, client_id=1)))
    return participant


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_dir": "."}, r"does not take the master's options \(data_dir\)"),
        ({"dataset": "./secrets"}, "is not one of sst2"),
        ({"num_pert": 10**9}, "is over 65,536"),
        ({"num_pert": 60_000, "train_batch_size": 10**6}, "is over 16,777,216"),
        ({"max_length": 10**9}, "is over the model's"),
    ],
)
def test_a_master_cannot_choose_files_or_unbounded_work(tiny, changes, message):
    with pytest.raises(RunError, match=message):
        welcomed(tiny, **changes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 10**9}, "has over 512 blocks"),
        ({"ffn_dim": 10**11}, r"needs [\d,.]+ GB"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "does not load"),
    ],
)
def test_a_masters_model_runs_no_code_and_must_fit(tiny, config, message):
    model = shutil.copytree(tiny, Path("model").resolve())
    (model / "own.py").write_text("open('ran', 'w')")
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | config)
    )
    with pytest.raises(RunError, match=message):
        welcomed(str(model))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (Instruction(client_ids=[0]), "for another client"),
        (Instruction(client_ids=[1] * 1000), "for another client"),
        (Instruction(kind=Instruction.SCORE), "for another client"),
        (Instruction(kind=9), "unknown kind"),
        (Instruction(client_ids=[1], base_round=1), "skips or repeats"),
        (
            Instruction(client_ids=[1], base_round=1, entries=[entry_of(1, 1, [0] * (2**18 + 1))]),
            "malformed entry",
        ),
    ],
)
def test_a_client_follows_no_instruction_beyond_its_part(tiny, instruction, message):
    with pytest.raises(RunError, match=message):
        welcomed(tiny).handle(Down(instruction=instruction))
