import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from sae.dashboards import tracking
from sae.dashboards.tracking import tracked

FAKE_API_KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.mark.parametrize(("has_api_key", "expected_mode"), [(False, "offline"), (True, "online")])
def test_a_run_is_online_only_with_an_api_key_and_never_prompts(wandb, tmp_path, has_api_key, expected_mode):
    wandb.login.return_value = has_api_key
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "tracking-v1", tmp_path / "wandb")
    with tracked(tmp_path):
        pass
    assert wandb.login.call_args.kwargs["prompt"] is False
    assert wandb.init.call_args.kwargs["mode"] == expected_mode
    assert wandb.init.call_args.kwargs["id"] == "569ce4848881"


def test_a_disabled_tracker_starts_no_run_and_writes_nothing(wandb, tmp_path):
    with tracked(tmp_path, enabled=False) as tracker:
        tracker.log({"loss": 1})
        tracker.log_directory()
    assert not wandb.init.called
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("method_name", ["init", "log", "finish"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_wandb_error_or_hang_prints_one_message(wandb, tmp_path, monkeypatch, capsys, method_name, hangs):
    unblock_event = threading.Event()

    def block_until_released(*args, **kwargs):
        unblock_event.wait()
        return MagicMock()

    monkeypatch.setattr(tracking, "TIMEOUT_SECONDS", 0.2 if hangs else 60)
    method = wandb.init if method_name == "init" else getattr(wandb.init(), method_name)
    method.side_effect = block_until_released if hangs else RuntimeError("mock failure")
    with tracked(tmp_path) as tracker:
        for step in range(3):
            tracker.log({"loss": 1}, step)
    unblock_event.set()
    assert capsys.readouterr().err.count("timed out" if hangs else "mock failure") == 1


def test_an_exception_in_the_block_propagates_and_fails_the_run(wandb, tmp_path):
    with pytest.raises(ZeroDivisionError), tracked(tmp_path):
        raise ZeroDivisionError
    wandb.init().finish.assert_called_once_with(1)


@pytest.mark.parametrize(
    ("configured_mode", "user_run_mode", "expected_mode"),
    [
        ("online", "offline", "offline"),
        ("offline", "online", "offline"),
        ("disabled", "online", "disabled"),
        ("online", "online", "online"),
    ],
)
def test_with_a_user_run_open_both_modes_must_be_online(wandb, tmp_path, configured_mode, user_run_mode, expected_mode):
    wandb.setup().settings.mode = configured_mode
    wandb.run = MagicMock(settings=MagicMock(mode=user_run_mode))
    with tracked(tmp_path):
        pass
    assert wandb.init.call_args.kwargs["mode"] == expected_mode


@pytest.mark.parametrize(("user_group", "expected_group"), [(None, "gpt2-suite"), ("mine", "mine")])
def test_the_group_applies_unless_the_user_has_set_one(wandb, tmp_path, user_group, expected_group):
    wandb.setup().settings.run_group = user_group
    with tracked(tmp_path, group="gpt2-suite"):
        pass
    assert wandb.init.call_args.kwargs["group"] == expected_group


def test_tables_and_pages_are_not_built_in_disabled_mode(wandb, tmp_path):
    wandb.setup().settings.mode = "disabled"
    rows = iter([["text"]])
    pages = iter(["<p>"])
    with tracked(tmp_path) as tracker:
        tracker.log_table("table", ["column"], rows)
        tracker.log_pages("pages", pages)
    assert [*rows, *pages] == [["text"], "<p>"]
    wandb.init().finish.assert_called_once_with(0)


@pytest.mark.parametrize(("has_process_group", "acting_rank"), [(False, 0), (True, 0), (True, 1)])
def test_a_later_rank_logs_only_while_it_acts_as_rank_zero(
    wandb, tmp_path, monkeypatch, has_process_group, acting_rank
):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: has_process_group)
    monkeypatch.setattr("sae.distributed.get_rank", lambda: acting_rank)
    with tracked(tmp_path) as tracker:
        assert tracker.enabled == (has_process_group and acting_rank == 0)


class MockServiceHandler(BaseHTTPRequestHandler):
    """The part of wandb's service that one run needs. Request bodies accumulate in `server.received_bytes`."""

    def do_POST(self):
        variables = json.loads(self.accept_request()).get("variables") or {}
        base_url = f"http://127.0.0.1:{self.server.server_port}"
        files = [{"name": name, "uploadUrl": f"{base_url}/{name}"} for name in variables.get("files", [])]
        project = {"id": "p", "name": "sparsescope", "entity": {"id": "e", "name": "me"}}
        data = {
            "upsertBucket": {"bucket": {"id": "r", "name": variables.get("name"), "project": project}},
            "viewer": {"id": "v"},
            "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files},
        }
        self.wfile.write(json.dumps({"data": data}).encode())

    def do_PUT(self):
        self.accept_request()

    def accept_request(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received_bytes += body
        self.send_response(200)
        self.end_headers()
        return body


def run_online_client(directory, port, api_key, connect_timeout=15):
    """Log with the real client to a local port, check that `api_key` is in no file or output, and return stderr."""
    pytest.importorskip("wandb")
    script = (
        "from sae.dashboards import tracking, wandb_run\n"
        f"wandb_run.CONNECT_TIMEOUT_SECONDS = {connect_timeout}\n"
        "with tracking.tracked('run', config={'a_setting': 1, 'data': '/private/corpus'}) as tracker:\n"
        "    tracker.log({'a_metric': 1})\n"
        "    tracker.log_table('texts', ['text'], [['private sentence']])\n"
        "    tracker.log_table('counts', ['a_column'], [[1]], private=False)\n"
        "    tracker.log_pages('pages', ['<p>private page</p>'])\n"
    )
    environment = os.environ | {
        "WANDB_MODE": "online",
        "WANDB_API_KEY": api_key,
        "WANDB_BASE_URL": f"http://127.0.0.1:{port}",
        "NETRC": str(directory / "netrc"),
        "NO_PROXY": "*",
    }
    environment.pop("WANDB_SERVICE", None)  # otherwise the client reuses the wandb process of an earlier test
    (directory / "private_script.py").write_text(script)
    command = [sys.executable, directory / "private_script.py"]
    process = subprocess.run(command, env=environment, cwd=directory, capture_output=True, timeout=120)
    assert process.returncode == 0
    assert not process.stdout
    file_contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    assert not any(api_key.encode() in content for content in [*file_contents, process.stderr])
    return process.stderr


def test_the_service_receives_the_run_and_no_system_information(tmp_path):
    with HTTPServer(("127.0.0.1", 0), MockServiceHandler) as server:
        server.received_bytes = b""
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stderr = run_online_client(tmp_path, server.server_port, FAKE_API_KEY)
        server.shutdown()
    assert b"offline" not in stderr
    assert b"failed" not in stderr
    assert b"a_setting" in server.received_bytes
    assert b"a_metric" in server.received_bytes
    assert sys.executable.encode() not in server.received_bytes
    assert b"a_column" in server.received_bytes
    assert b"createArtifact" not in server.received_bytes  # its manifest would hold local paths
    assert b"private" not in server.received_bytes
    assert b"--upload-text" in stderr


@pytest.mark.parametrize("api_key", [FAKE_API_KEY, "a-truncated-key"])
def test_an_unresponsive_server_or_a_malformed_key_gives_an_offline_run(tmp_path, api_key):
    with socket.create_server(("127.0.0.1", 0)) as server:
        stderr = run_online_client(tmp_path, server.getsockname()[1], api_key, connect_timeout=0.5)
    assert b"logged offline" in stderr
    assert b"a_metric" in next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
    synced_paths = [*tmp_path.glob("run/wandb/*/*.wandb"), *tmp_path.glob("run/wandb/*/files/**/*.*")]
    assert not any(b"private" in path.read_bytes() for path in synced_paths)
