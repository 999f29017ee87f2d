"""The program that calls the client of Weights & Biases or MLflow, for trackers.py.

It has a process of its own, as the clients can block for ever, even at exit, and hook the standard
streams and signals. It answers each line of JSON, `[METHOD, ARGUMENTS...]`, with one. It is run by
its path, so it imports neither jaxmoe nor JAX.
"""

import contextlib
import json
import os
import re
import sys
import threading
import urllib.parse
from collections.abc import Callable
from typing import Any

PROJECT = "jaxmoe"  # unless the client's own variable names one
CHECK_SECONDS = 5  # a service that takes longer to check a login is taken to be down

Json = dict[str, Any]
Row = tuple[int, float, dict[str, float]]  # a step, its time and its metrics


class Refused(Exception):
    """The user must change something first."""


class Wandb:
    def connect(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ["WANDB_SILENT"] = "true"  # or a login waits for the user's name, to print it
        import wandb

        self._wandb, self._settings = wandb, wandb.setup().settings
        self._is_online = self._settings.mode not in ("offline", "dryrun", "disabled")
        if self._is_online:
            # In this order, since the client verifies a key only when it first reads it.
            _check_login(lambda: wandb.login(prompt=False, verify=True), _WANDB_LOGIN)
            if not wandb.login(prompt=False, verify=False):
                raise Refused(f"You are not logged in. {_WANDB_LOGIN}")

    def open(self, saved: Json, folder: str, name: str, config: Json) -> Json:
        # Metrics and the config alone: no code, console, command line, packages or machine.
        private = self._wandb.Settings(
            console="off",
            host="",
            program=PROJECT,
            save_code=False,
            disable_code=True,
            disable_git=True,
            label_disable=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            stop_fn=lambda: None,
        )
        self._run = run = self._wandb.init(
            id=saved.get("id"),
            resume="allow" if saved else None,
            entity=saved.get("entity"),
            project=saved.get("project") or self._settings.project or PROJECT,
            name=None if saved else self._settings.run_name or name,
            dir=os.environ.get("WANDB_DIR") or folder,
            config=config,
            allow_val_change=True,
            settings=private,
        )
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        # The client uploads in the background, so only the service knows what has arrived.
        step = (run.summary if self._is_online else saved).get("step", 0)
        state = {"id": run.id, "entity": run.entity or None, "project": run.project, "step": step}
        return {"state": state, "where": run.url if self._is_online else os.path.dirname(run.dir)}

    def log(self, rows: list[Row]) -> None:
        for step, _, metrics in rows:
            # Online, the client must number the rows, or it would drop a step that is repeated.
            # Offline it would number each start's rows from 0.
            number = None if self._is_online else step
            self._run.log(metrics | {"step": step}, step=number, commit=True)

    def close(self, status: str) -> None:
        self._run.finish({"finished": 0, "failed": 1, "killed": 255}[status])
        self._wandb.teardown()  # waits until its files are closed


class Mlflow:
    def connect(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # By default a failure would be reported only after many minutes. The caller retries.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        import mlflow

        self._entities, self._uri = mlflow.entities, mlflow.get_tracking_uri()
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        is_server = urllib.parse.urlsplit(self._uri).scheme in ("http", "https")
        try:
            self._client = mlflow.MlflowClient()
        except Exception as error:
            raise Refused(f"{_reason(error)}. Check MLFLOW_TRACKING_URI.") from None
        if is_server or self._uri.startswith("databricks"):
            fix = "Set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and its _PASSWORD."
            _check_login(lambda: self._client.get_experiment_by_name(self._experiment), fix)

    def open(self, saved: Json, folder: str, name: str, config: Json) -> Json:
        client, entities = self._client, self._entities
        if run := self._find(saved.get("id")):
            client.update_run(run.info.run_id, "RUNNING")
        else:
            run, saved = client.create_run(self._experiment_id(), run_name=name), {}
        self._id, params = run.info.run_id, run.data.params
        values = {key: str(value) for key, value in config.items()}
        new = [entities.Param(key, value) for key, value in values.items() if key not in params]
        # A parameter cannot change, so a resume's changes become tags.
        tags = [
            entities.RunTag(f"resumed.{key}", value)
            for key, value in values.items()
            if params.get(key, value) != value or f"resumed.{key}" in run.data.tags
        ]
        client.log_batch(self._id, params=new, tags=tags, synchronous=True)
        state = {"id": self._id, "step": saved.get("step", 0)}
        return {"state": state, "where": f"run {self._id} at {_without_password(self._uri)}"}

    def log(self, rows: list[Row]) -> None:
        metrics = [
            # With a slash, `eval_loss/web` would need a folder where a file store has `eval_loss`.
            self._entities.Metric(re.sub(r"[^\w. -]", ".", key)[:250], value, int(time * 1e3), step)
            for step, time, values in rows
            for key, value in values.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, status.upper())

    def _find(self, run_id: str | None) -> Any:
        """Return a run, or None if it was deleted or belongs to another store."""
        try:
            run = run_id and self._client.get_run(run_id)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        found = self._client.get_experiment_by_name(self._experiment)
        return found.experiment_id if found else self._client.create_experiment(self._experiment)


_WANDB_LOGIN = "Run `wandb login`, or set WANDB_API_KEY, or set WANDB_MODE=offline."
# Neither client has one error class for a rejected login that an outage does not also raise.
_REJECTED = re.compile(r"(?<![\w:.=])40[13]\b|unauthenticated|permission.denied", re.IGNORECASE)


def _check_login(request: Callable[[], object], fix: str) -> None:
    """Refuse if the service rejects a request's credentials. An outage is no reason to."""
    reasons = []

    def ask() -> None:
        try:
            request()
        except Exception as error:
            reasons.append(_reason(error))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(CHECK_SECONDS)
    if reasons and _REJECTED.search(reasons[0]):
        raise Refused(f"The login was rejected ({reasons[0]}). {fix}")


def _without_password(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def _reason(error: Exception) -> str:
    return _without_password(" ".join(str(error).split()))[:400].rstrip(".") or repr(error)


def main(name: str) -> None:
    # The clients print to standard output too.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    client: Wandb | Mlflow = Wandb() if name == "wandb" else Mlflow()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(client, method)(*arguments)}
        except ImportError as error:
            reply = {"error": f"{_reason(error)}. Install it with: pip install 'jaxmoe[{name}]'"}
        except Exception as error:
            reply = {"error": str(error) if isinstance(error, Refused) else f"{_reason(error)}."}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(reply), file=replies, flush=True)
    # The run's process has died, and so cannot end this one if the service is down.
    threading.Timer(30, os._exit, [1]).start()
    with contextlib.suppress(Exception):
        client.close("failed")
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
