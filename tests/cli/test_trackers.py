"""Sending metrics with the real clients, offline or to 127.0.0.1, and reading back their stores."""

import json
import math
import os
import queue
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from jaxmoe.cli import main
from jaxmoe.errors import UsageError
from jaxmoe.experiments import run
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder, trackers
from jaxmoe.experiments.folder.logs import open_log
from jaxmoe.experiments.folder.trackers import Service

pytestmark = pytest.mark.slow
SECRET = "s3cret" * 7


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if self.server.status is None:
            return self.rfile.read()  # until the client has gone
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        return self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Serve one HTTP status to every request, or no answer if it is None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.status, server.url = 401, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def offline(server, tmp_path, monkeypatch):
    """Hide the user's logins and settings, and point every address of the clients at `server`."""
    for name in [*os.environ]:
        if name.startswith(("WANDB_", "MLFLOW_", "DATABRICKS_", "XDG_", "NETRC")):
            monkeypatch.delenv(name)
    variables = {
        "HOME": str(tmp_path),
        "SOME_TOKEN": SECRET,
        "WANDB_MODE": "offline",
        "WANDB_HOST": "a-private-host",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": server.url,
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": server.url,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trackers, "SEND_SECONDS", 0.05)


def needs(name):
    if not find_spec(name):
        pytest.skip(f"needs {name}")


def wandb_records(file):
    """Parse W&B's log: after a header, checksummed pieces in blocks of 32 KiB, as in LevelDB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def stored_by_wandb(folder):
    """Return each run's config, its (step, key, value) in order, and whether it finished."""
    runs = {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        for record in wandb_records(file):
            if record.HasField("run"):
                found = runs.setdefault(record.run.run_id, {"config": {}, "points": []})
                found["config"] |= {
                    i.key: i.value_json.strip('"') for i in record.run.config.update
                }
            elif record.HasField("history"):
                items = record.history.item
                row = {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}
                found["points"] += [(row["step"], key, value) for key, value in row.items()]
            elif record.HasField("exit"):
                found["finished"] = record.exit.exit_code == 0
    return list(runs.values())


def stored_by_mlflow(_):
    import mlflow

    client, runs = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"]), []
    for each in client.search_runs([client.get_experiment_by_name("jaxmoe").experiment_id]):
        history = (client.get_metric_history(each.info.run_id, key) for key in each.data.metrics)
        changed = {key.removeprefix("resumed."): text for key, text in each.data.tags.items()}
        runs.append(
            {
                "config": each.data.params | changed,
                "points": [(m.step, m.key, m.value) for metrics in history for m in metrics],
                "finished": each.info.status == "FINISHED",
            }
        )
    return runs


def curve(tracked, name):
    return [(step, value) for step, key, value in tracked["points"] if key == name]


def logged(folder, name):
    return [(row["step"], row[name]) for row in RunFolder(folder).read_metrics() if name in row]


@pytest.mark.parametrize(
    ("name", "stored"), [("wandb", stored_by_wandb), ("mlflow", stored_by_mlflow)]
)
def test_a_resume_continues_the_tracked_run(name, stored, tiny, compiled, tmp_path):
    needs(name)
    out = tmp_path / "run"

    def train(steps, tracker=name, **options):
        config = load_config(tiny, {"steps": steps, "tracker": tracker})
        run.train(config, out, cpu_devices=4, resume=True, **options)

    def crash(row):
        if row["step"] == 5:
            raise MemoryError

    train(2, tracker=None)
    with pytest.raises(MemoryError):
        train(8, callback=crash)
    (tracked,) = stored(out)
    assert curve(tracked, "loss") == logged(out, "loss") and not tracked["finished"]

    train(6)  # from step 4
    (tracked,) = stored(out)
    losses = logged(out, "loss")
    assert curve(tracked, "loss") == losses[:5] + losses[4:] and tracked["finished"]
    assert curve(tracked, "eval_loss") == logged(out, "eval_loss")
    assert {step for step, _ in curve(tracked, "imbalance")} == {*range(1, 7)}
    assert (tracked["config"]["steps"], tracked["config"]["data.seq_len"]) == ("6", "16")

    files = [*out.glob("wandb/offline-run-*/*.wandb"), *out.glob("wandb/offline-run-*/files/**/*")]
    sent = b"".join(f.read_bytes() for f in [*files, *tmp_path.glob("store/**/*")] if f.is_file())
    text = (tiny.parent / "text.txt").read_text("utf-8")
    for private in (SECRET, text[:40], "clients.py", "numpy==", "a-private-host"):
        assert private.encode() not in sent


def test_a_service_catches_up_after_an_outage(copy, tmp_path, monkeypatch):
    needs("mlflow")
    monkeypatch.setattr(trackers, "QUEUED_ROWS", 2)
    said, store = queue.SimpleQueue(), tmp_path / "store"
    (copy / trackers.TRACKED_RUN).write_text('{"mlflow": {"id": "of another run", "step": 6}}')
    with Service("mlflow", said.put) as service:
        write = open_log(RunFolder(copy), 6, service, resume=False)
        assert "Sending the metrics" in said.get(timeout=60)
        service._client.kill()
        for step in range(7, 12):
            row = {"step": step, "loss": step / 8, "eval_loss": 1, "eval_loss/a (b)": math.nan}
            write(row | {"samples": [{"text": SECRET}]}, False)
        assert "will try again" in said.get(timeout=60)
    (tracked,) = stored_by_mlflow(copy)
    assert dict(curve(tracked, "loss")) == dict(logged(copy, "loss")) and tracked["finished"]
    assert [math.isnan(value) for _, value in curve(tracked, "eval_loss.a .b.")] == [True] * 5
    assert not any(SECRET in f.read_text() for f in store.rglob("*") if f.is_file())
    assert said.empty()


def test_a_service_that_never_answers_does_not_hold_the_run(
    server, tiny, compiled, monkeypatch, capsys
):
    needs("wandb")
    server.status = None
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.1)
    result = run.train(load_config(tiny, {"tracker": "wandb"}), "run", cpu_devices=4)
    assert int(result.state.step) == 6
    assert "may lack some steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("wandb", "", "not logged in. Run `wandb login`"),
        ("wandb", SECRET, "login was rejected.*WANDB_API_KEY"),
        ("mlflow", SECRET, "login was rejected.*MLFLOW_TRACKING_TOKEN"),
    ],
)
def test_a_bad_login_is_refused(name, key, message, server, monkeypatch):
    needs(name)
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", f"//me:{key}@"))
    with pytest.raises(UsageError, match=message) as refusal:
        Service(name, print)
    assert SECRET not in str(refusal.value)


def test_a_missing_package_stops_training_at_once_and_no_other_command(copy, tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("import wandb_is_absent")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    config = load_config(None, {"tracker": "wandb", "init": "no such model"})
    for start in (lambda: run.train(config, "new"), lambda: run.check(config)):
        with pytest.raises(UsageError, match=r"pip install 'jaxmoe\[wandb\]'"):
            start()
    assert not (tmp_path / "new").exists()
    stored = copy / "config.toml"
    stored.write_text(f'tracker = "wandb"\n{stored.read_text()}')
    (tmp_path / "a.txt").write_text("some text")
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(copy), "--data", "a.txt", "--mesh", "1x1"])
