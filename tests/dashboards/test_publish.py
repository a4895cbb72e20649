"""The records that the real wandb client writes offline."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from sae.cli import main
from sae.dashboards import publish, tracking
from sae.escaping import escape_control_characters


class ParsedDocument(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.ids = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids += [value for name, value in attributes if name == "id"]

    def handle_data(self, data):
        self.text += data


def read_wandb_records(log_path):
    output = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", log_path])
    return [json.loads(line) for line in output.splitlines()]


def test_every_live_feature_is_logged_to_the_existing_wandb_run(indexed_scope, markup_texts, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setattr(tracking, "MAX_TABLE_ROWS", 50)
    monkeypatch.setattr(publish, "MIN_FEATURES_PER_PAGE", 30)
    index = indexed_scope.features
    with tracking.tracked(index.run, config={"l0": 12}) as tracker:
        tracker.log({"loss": 2.0}, step=20)
        tracker.log({"loss": 1.0}, step=10)  # as after a resume
    assert main(["features", str(index.run), "--artifact"]) == 0

    training_log, features_log = sorted(index.run.glob("wandb/offline-run-*/*.wandb"))
    assert training_log.name == features_log.name
    records = read_wandb_records(training_log) + read_wandb_records(features_log)
    history = [item for record in records if "history" in record for item in record["history"]["item"].items()]
    assert [value for name, value in history if name == "loss"] == [2, 1]
    latest_values = dict(history)
    assert latest_values["held_out/l0"] == 12.5
    assert latest_values["index/dead"] == 128 - len(index.live_ids) > 0
    assert sum(latest_values["log10_density.values"]) == len(index.live_ids)

    artifact = next(record["artifact"] for record in records if record.get("artifact", {}).get("type") == "model")
    artifact_paths = {entry["path"] for entry in artifact["manifest"]["contents"]}
    assert {"cfg.json", "features.safetensors", "dashboard/index.html"} <= artifact_paths
    assert not any(path.startswith(("wandb", ".")) for path in artifact_paths)

    def read_media_file(relative_path):
        return (features_log.parent / "files" / relative_path).read_text(encoding="utf-8")

    tables = [json.loads(read_media_file(latest_values[f"features{suffix}.path"])) for suffix in ("", "_2", "_3")]
    rows = [dict(zip(table["columns"], row, strict=True)) for table in tables for row in table["data"]]
    documents = [ParsedDocument(read_media_file(entry["path"])) for entry in latest_values["examples.html"]]
    assert [row["id"] for row in rows] == index.live_ids
    for row in rows:
        assert row["density"] == index[row["id"]].density
        assert f"feature-{row['id']}" in documents[row["examples_page"]].ids
        text_cells = [cell for cell in row.values() if isinstance(cell, str)]
        assert all(cell.isprintable() and not cell.startswith(tuple("=+-@")) for cell in text_cells)
    expected_tags = {"meta", "body", "style", "div", "h4", "table", "tr", "th", "td", "code", "span"}
    assert all(document.tags == expected_tags for document in documents)
    for text in markup_texts:
        assert any(escape_control_characters(text) in document.text for document in documents)


def test_offline_runs_stay_in_their_directory_and_keep_their_own_ids_under_a_sweep_agent(tmp_path):
    pytest.importorskip("wandb")
    script = (
        "import os\n"
        "from sae.dashboards.tracking import tracked\n"
        "environment = dict(os.environ)\n"
        "for name in 'ab':\n"
        "    with tracked(name) as tracker:\n"
        "        tracker.log_table('texts', ['text'], [['corpus text']])\n"
        "        tracker.log_directory()\n"
        "assert dict(os.environ) == environment\n"
    )
    home = tmp_path / "home"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {f"WANDB_{name}_DIR": str(home) for name in ("CONFIG", "CACHE", "DATA", "ARTIFACT")}
    environment |= {"WANDB_MODE": "offline", "WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "agent"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)

    assert not [path for path in home.rglob("*") if path.is_file() and b"corpus text" in path.read_bytes()]
    run_ids = set()
    for log_path in tmp_path.glob("[ab]/wandb/offline-run-*/*.wandb"):
        run = next(record["run"] for record in read_wandb_records(log_path) if "run" in record)
        run_ids.add(run["run_id"])
        assert run["sweep_id"] == "sweep" and run["resume"] and not run.get("host")
        assert any(b"corpus text" in path.read_bytes() for path in log_path.parent.glob("files/media/table/*"))
    assert len(run_ids - {"agent"}) == 2
