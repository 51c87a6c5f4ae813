"""A Hub that fails, and proxies in the environment. Each server is a mock on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.commands import call, free_port
from zo_fed.errors import RunError
from zo_fed.models.loading import load_model, load_tokenizer


class Mock(BaseHTTPRequestHandler):
    """Serves the server's `files`, and its `failure` for any other request."""

    def answer(self):
        self.server.asked.append(self.command)
        content = self.server.files.get(self.path.rpartition("/")[2])
        status, code = (200, "") if content else self.server.failure
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "0" * 40, "ETag": str(hash(content))}
        for name, value in (headers | {"Content-Length": len(content or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        if content and self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET = do_CONNECT = answer  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.asked, server.files, server.failure = [], {}, (503, "")
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    def hub_at(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps its endpoint
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return hub_at


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        ((503, ""), 1, "Try again later"),
        ((429, ""), 1, "Try again later"),
        (None, 1, "Try again later"),
        ((404, "RepoNotFound"), 2, "does not load"),
        ((401, "GatedRepo"), 2, "is gated"),
    ],
)
def test_only_an_outage_is_worth_another_attempt(server, hub_at, capsys, failure, status, message):
    server.failure = failure
    hub_at(server.url if failure else f"http://127.0.0.1:{free_port()}")
    assert call("simulate", "--dataset=demo", "--large-model=someone/model") == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("failure", "status"), [((503, ""), 1), ((404, "EntryNotFound"), 2)])
@pytest.mark.parametrize("load", [lambda name: load_model(name), load_tokenizer])
def test_an_outage_after_the_config_is_not_a_missing_file(
    server, hub_at, tiny, load, failure, status
):
    hub_at(server.url)
    server.files = {"config.json": Path(tiny, "config.json").read_bytes()}
    server.failure = failure
    with pytest.raises(RunError) as raised:
        load("someone/model")
    assert raised.value.exit_status == status


@pytest.mark.parametrize(("variable", "used"), [("https_proxy", False), ("grpc_proxy", True)])
def test_only_grpcs_own_variable_sends_it_through_a_proxy(server, monkeypatch, variable, used):
    monkeypatch.setattr("zo_fed.rpc.settings.is_loopback", lambda _: False)  # as another node
    for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, server.url)
    assert call("status", "--insecure", f"--rpc_master_port={free_port()}") == 1
    assert ("CONNECT" in server.asked) == used
