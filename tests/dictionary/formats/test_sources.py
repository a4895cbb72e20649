import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from sae import InputError
from sae.dictionary.formats.sources import find_weights_file

REPOSITORY_FILES = ["README.md", "config.json", "state.pt"]
REPOSITORY_FILES += [f"layers.{layer}/{name}" for layer in (1, 10, "2:v1") for name in ("cfg.json", "sae.safetensors")]


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


class HubRequestHandler(BaseHTTPRequestHandler):
    """The repository lab/saes, with any revision, and lab/gated. Each file contains its own revision and name."""

    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        status = 200
        revision = ""
        body = ""
        if path.startswith(("/api/models/lab/saes/tree/", "/api/models/lab/gated/tree/")):
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in REPOSITORY_FILES])
        elif path.startswith("/lab/saes/resolve/"):
            body = path.removeprefix("/lab/saes/resolve/")
            revision = body.split("/")[0]
        elif path.startswith("/lab/gated/resolve/"):
            status = 401
        else:
            status = 404
        self.send_response(status)
        if status == 401:
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", "Access to model lab/gated is restricted.")
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body.encode()

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def list_downloads(monkeypatch, tmp_path):
    """Point the real client at a local hub. The result lists the downloaded files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield lambda: sorted(path.read_text() for path in tmp_path.glob("*/snapshots/**/*") if path.is_file())
        server.shutdown()


def test_a_dictionary_is_found_from_its_file_its_config_or_a_parent_directory(tmp_path):
    run = tmp_path / "é [1]"
    create_empty_files(run, "layers.1/sae.safetensors", "layers.1/cfg.json", "optimizer_0.pt", ".partial.x/ae.pt")
    for source in ("", "layers.1", "layers.1/cfg.json", "layers.1/sae.safetensors"):
        assert find_weights_file(str(run / source)) == run / "layers.1/sae.safetensors"


def test_a_top_level_dictionary_takes_precedence_over_checkpoints(tmp_path):
    create_empty_files(tmp_path, "sae_weights.safetensors", "checkpoints/1/sae_weights.safetensors")
    assert find_weights_file(tmp_path) == tmp_path / "sae_weights.safetensors"


def test_zero_or_several_dictionaries_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        find_weights_file(str(tmp_path / "typo"))
    with pytest.raises(InputError, match="contains no dictionary"):
        find_weights_file(tmp_path)
    create_empty_files(tmp_path, "0.pt", "1.pt", "._0.pt")
    with pytest.raises(InputError, match=r"2 dictionaries.*0\.pt, 1\.pt"):
        find_weights_file(tmp_path)


@pytest.mark.parametrize(
    ("source", "revision", "directory"),
    [
        ("lab/saes/layers.1/", "main", "layers.1"),
        ("lab/saes/layers.1/sae.safetensors", "main", "layers.1"),
        ("lab/saes@old/layers.1", "old", "layers.1"),
        ("https://huggingface.co/lab/saes/tree/old/layers.2%3Av1", "old", "layers.2:v1"),
        ("https://huggingface.co/lab/saes/resolve/main/layers.1/sae.safetensors?download=true", "main", "layers.1"),
    ],
)
def test_only_one_dictionary_and_its_configs_are_downloaded(list_downloads, source, revision, directory):
    weights_path = find_weights_file(source)
    # The readers take the release from the path, and read the configs in the parent directories.
    assert "lab--saes" in str(weights_path) and weights_path.parent.name == directory
    paths = weights_path.parent.with_name("config.json"), weights_path.with_name("cfg.json"), weights_path
    expected = [
        f"{revision}/{name}" for name in ("config.json", f"{directory}/cfg.json", f"{directory}/sae.safetensors")
    ]
    assert list_downloads() == [path.read_text() for path in paths] == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lab/saes", "layers.1, layers.10"),
        ("lab/saes/layers.2", "no dictionary"),
        ("lab/typo", "from the hub failed: .*404"),
        ("lab/gated/layers.1", "Access to model lab/gated is restricted.*hf auth login"),
    ],
)
def test_an_ambiguous_unknown_or_gated_hub_id_downloads_nothing(list_downloads, source, message):
    with pytest.raises(InputError, match=message) as raised:
        find_weights_file(source)
    assert not list_downloads() and "\n" not in str(raised.value)


@pytest.mark.parametrize("source", ["lab/saes/layers.1", "lab/saes@old/layers.1/sae.safetensors"])
def test_offline_only_a_cached_dictionary_is_found(list_downloads, monkeypatch, source):
    expected = find_weights_file(source)
    find_weights_file("lab/saes/layers.2:v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_weights_file(source) == expected
    for uncached_source in ("lab/saes/layers.10", "lab/saes@new/layers.1", "lab/other"):
        with pytest.raises(InputError, match="offline mode is enabled"):
            find_weights_file(uncached_source)
