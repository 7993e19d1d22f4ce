"""As much of the Hugging Face Hub as its client needs to push and to download, on loopback."""

import base64
import hashlib
import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import flask
import yaml
from werkzeug.serving import make_server

from tests.support.servers import running

WRITER, READER = "hf_writing_secret", "hf_reading_secret"


@dataclass
class Repository:
    private: bool
    commits: list[dict[str, bytes]] = field(default_factory=lambda: [{}])
    gated: bool = False
    """Anyone may list its files, but nobody may fetch them."""
    queued: list[dict[str, bytes]] = field(default_factory=list)
    """Commits of somebody else's. One lands after each look-up of a revision."""

    def at(self, revision):
        """A commit's name is its number."""
        number = len(self.commits) - 1 if revision == "main" else int(revision) if revision.isdigit() else 99
        return (f"{number:040d}", self.commits[number]) if number < len(self.commits) else _missing("RevisionNotFound")


def _missing(code, status=404):
    flask.abort(flask.Response(json.dumps({"error": code}), status, {"X-Error-Code": code}))


def _is_large(path):
    return path.endswith((".safetensors", ".onnx"))


def _oid(path, data):
    return (hashlib.sha256(data) if _is_large(path) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


@contextmanager
def loopback_hub():
    """Yields its URL, and its repositories by name."""
    app, request, repositories, uploads = flask.Flask(__name__), flask.request, {}, {}
    model = "/api/models/<owner>/<name>"

    def token():
        return request.headers.get("Authorization", "").removeprefix("Bearer ")

    def find(owner, name):
        found = repositories.get(f"{owner}/{name}")
        return found if found and (token() in (WRITER, READER) or not found.private) else _missing("RepoNotFound")

    @app.before_request
    def guard():
        if (request.method == "POST" or "whoami" in request.path) and token() not in (WRITER, READER):
            return {"error": "Invalid credentials"}, 401
        return ({"error": "Forbidden"}, 403) if request.method == "POST" and token() != WRITER else None

    @app.get("/api/whoami-v2")
    def whoami():
        return {"name": "me"}

    @app.post("/api/repos/create")
    def create():
        name = f"{request.json['organization']}/{request.json['name']}"
        status = 409 if name in repositories else 200
        repositories.setdefault(
            name, Repository(request.json.get("visibility") == "private" or bool(request.json.get("private")))
        )
        return {"url": request.host_url + name}, status

    @app.post("/api/validate-yaml")
    def validate():
        assert yaml.safe_load(request.json["content"].split("\n---\n")[0])["pipeline_tag"]
        return {}

    @app.get(model)
    @app.get(f"{model}/revision/<revision>")
    def information(owner, name, revision="main"):
        sha, files = (found := find(owner, name)).at(revision)
        if found.queued:
            found.commits.append(found.queued.pop(0))
        return {
            "id": f"{owner}/{name}",
            "sha": sha,
            "private": found.private,
            "siblings": [{"rfilename": path} for path in files],
        }

    @app.get(f"{model}/tree/<revision>")
    @app.get(f"{model}/tree/<revision>/<path:folder>")
    def tree(owner, name, revision, folder=""):
        files = find(owner, name).at(revision)[1].items()
        return [
            {"type": "file", "path": p, "size": len(data), "oid": _oid(p, data)}
            for p, data in files
            if p.startswith(folder)
        ]

    @app.post(f"{model}/preupload/main")
    def preupload(owner, name):
        known = {path: _oid(path, data) for path, data in find(owner, name).commits[-1].items()}
        paths = [file["path"] for file in request.json["files"]]
        modes = [{"path": path, "uploadMode": "lfs" if _is_large(path) else "regular"} for path in paths]
        return {"files": [{**mode, "shouldIgnore": False, "oid": known.get(mode["path"])} for mode in modes]}

    @app.post("/<owner>/<name>.git/info/lfs/objects/batch")
    def batch(owner, name):
        objects = request.get_json(force=True)["objects"]
        return {
            "objects": [
                {**one, "actions": {"upload": {"href": f"{request.host_url}lfs/{one['oid']}"}}} for one in objects
            ]
        }

    @app.put("/lfs/<oid>")
    def upload(oid):
        uploads[oid] = request.get_data()
        return ""

    @app.post(f"{model}/commit/main")
    def commit(owner, name):
        files = dict((found := find(owner, name)).commits[-1])
        for line in map(json.loads, request.get_data().splitlines()):
            if line["key"] == "deletedFile":
                del files[line["value"]["path"]]
            elif line["key"] != "header":
                value = line["value"]
                files[value["path"]] = (
                    uploads[value["oid"]] if line["key"] == "lfsFile" else base64.b64decode(value["content"])
                )
        found.commits.append(files)
        return {
            "commitUrl": f"{request.host_url}{owner}/{name}/commit/{found.at('main')[0]}",
            "commitOid": found.at("main")[0],
        }

    @app.get("/<owner>/<name>/resolve/<revision>/<path:path>")
    def download(owner, name, revision, path):
        sha, files = (found := find(owner, name)).at(revision)
        if found.gated:
            _missing("GatedRepo", 403)
        data = files[path] if path in files else _missing("EntryNotFound")
        reply = flask.Response(data, headers={"X-Repo-Commit": sha, "ETag": _oid(path, data)})
        return reply.make_conditional(request, accept_ranges=True, complete_length=len(data))

    with running(make_server("127.0.0.1", 0, app, threaded=True)) as port:
        yield f"http://127.0.0.1:{port}", repositories
