"""A Hugging Face hub on 127.0.0.1, with the three kinds of request that a download makes."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

NAME = "owner/model"
_ROUTES = (
    r"/api/(?:models|datasets)/(?P<name>[^/]+/[^/]+)(?:/(?P<kind>revision|tree)/(?P<revision>[^/]+))?",
    r"/(?:datasets/)?(?P<name>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
)


class Hub(ThreadingHTTPServer):
    """Serves one repository, `NAME`: a model, or a data set if `is_dataset`.

    `sent` lists the files that were downloaded, and `asked` counts all requests.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs, self.sent = {}, {}, []
        self.gated = self.down = self.silent = self.is_dataset = False
        self.unanswered = self.asked = 0
        self.on_download = lambda: None

    def push(self, folder, ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.commits[commit] = {f.relative_to(folder).as_posix(): f.read_bytes() for f in files}
        self.refs[ref] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked += 1
        if hub.silent:
            hub.unanswered += 1
            return self.rfile.read()  # until the client gives up
        if hub.down:
            return None  # the connection closes with no answer
        asked = next(filter(None, (re.fullmatch(route, path) for route in _ROUTES)), None)
        if not asked or asked["name"] != NAME or ("/datasets/" in path) != hub.is_dataset:
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        revision = unquote(asked["revision"] or "main")
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if asked["kind"] == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ""} for n in files]
            return self.answer(200, json.dumps(tree).encode())
        if asked["kind"] != "resolve":
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, json.dumps(info).encode())
        name = unquote(asked["file"])
        if hub.gated and name != "README.md":
            return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        data = files[name]
        if self.command == "GET":
            hub.sent.append(name)
            hub.on_download()
        return self.answer(
            200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        )

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(cache):
    """Start a mock hub, and point this process's client at it, with an empty cache and no token."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for key, value in settings.items():
            patch.setattr(constants, key, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
