"""A stand-in for wandb's server, on loopback. It keeps what it is sent.

Its replies follow the client's source: the queries of core/api/graphql, and the readers in
core/internal/runbranch and core/internal/filestream.
"""

import base64
import collections
import dataclasses
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

KEY, ENTITY = "0" * 40, "me"


class Refusal(Exception):
    """Its arguments are an HTTP status, and perhaps a message."""


@dataclasses.dataclass
class Run:
    id: str
    fields: dict = dataclasses.field(default_factory=dict)  # those of UpsertBucket
    lines: list = dataclasses.field(default_factory=list)
    summary: dict = dataclasses.field(default_factory=dict)
    files: dict = dataclasses.field(default_factory=dict)
    ends: list = dataclasses.field(default_factory=list)  # "preempting", and exit codes

    @property
    def config(self):
        return {key: one["value"] for key, one in json.loads(self.fields["config"]).items()}

    @property
    def history(self):
        return [json.loads(line) for line in self.lines]

    def curve(self, name, axis="length"):
        return [(line[axis], line[name]) for line in self.history if name in line]

    def file(self, key):
        return self.files[self.summary[key]["path"]]

    def table(self, key):
        table = json.loads(self.file(key))
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    @property
    def charts(self):
        panels = self.config["_wandb"].get("visualize", {})
        return {key: panel["panel_config"] for key, panel in panels.items()}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.presets, self.requests = {}, {}, collections.Counter()
        self.unknown = []  # requests that it has no reply to
        self.fault = lambda kind: None  # gives the status with which to refuse a request
        self.most_lines = None  # of a run's history, after which it drops the rest
        self.deleted = set()  # ids, which can never be used again
        self.deleted_status = 409  # the site has answered with this, and with 400
        self.lock = threading.Lock()

    def of_kind(self, job_type):
        runs = (run for run in self.runs.values() if run.fields["jobType"] == job_type)
        return {run.fields["displayName"]: run for run in runs}

    def delete(self, run):
        self.deleted.add(self.runs.pop(run.id).id)

    def handle_error(self, request, address):
        """A client that has given up closes its connections."""

    def reply(self, path, body, authorization):
        parts = path.split("/", 3)[1:]
        request = json.loads(body) if parts[0] == "graphql" else {}
        kind = re.search(r"(?:query|mutation) (\w+)", request["query"])[1] if request else parts[0]
        self.requests[kind] += 1
        if status := self.fault(kind):
            raise Refusal(status)
        if kind == "upload":
            if parts[1] in self.runs:
                self.runs[parts[1]].files[unquote(parts[2])] = body
            return {}
        if authorization != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            raise Refusal(401)
        if kind == "files":
            return self.stream(self.runs[path.split("/")[-2]], json.loads(body))
        if not hasattr(self, kind):
            self.unknown.append(request or path)
            raise Refusal(400)
        return {"data": getattr(self, kind)(**request.get("variables") or {})}

    def stream(self, run, request):
        files = request.get("files", {})
        if chunk := files.get("wandb-history.jsonl"):
            lines = run.lines[: chunk["offset"]] + chunk["content"]
            run.lines = lines[: self.most_lines]
            if run.lines != lines:
                raise Refusal(400)
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        run.ends += ["preempting"] * bool(request.get("preempting"))
        run.ends += [request.get("exitcode", 0)] * bool(request.get("complete"))
        return {"exitcode": None, "limits": {}}

    def upload_url(self, owner, name):
        return f"{self.url}/upload/{owner}/{quote(name)}"

    def Viewer(self):
        user = {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}"}
        return {"viewer": user | {"teams": {"edges": []}}}

    def ServerFeaturesQuery(self):
        return {"serverInfo": {"features": []}}

    def RunStoppedStatus(self, **_):
        return {"project": {"run": {"stopped": False}}}

    def UpsertBucket(self, **fields):
        name = fields["name"] or fields["id"]
        if name in self.deleted:
            raise Refusal(
                self.deleted_status,
                f"run {name} was previously created and deleted; try a new run id",
            )
        run = self.runs.setdefault(name, Run(name))
        run.fields |= {key: value for key, value in fields.items() if value is not None}
        project = {"name": run.fields["project"], "entity": {"name": ENTITY}}
        bucket = {"id": name, "name": name, "displayName": run.fields["displayName"]}
        bucket |= {"project": project, "historyLineCount": len(run.lines)}
        return {"upsertBucket": {"bucket": bucket}}

    def RunResumeStatus(self, name, **_):
        run = self.runs.get(name)
        bucket = run and {
            "id": name,
            "name": name,
            "config": run.fields["config"],
            "wandbConfig": json.dumps(run.config["_wandb"]),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps(run.lines[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "notes": run.fields.get("notes"),
        }
        return {"model": {"bucket": bucket}}

    def CreateRunFiles(self, run, files, **_):
        files = [{"name": name, "uploadUrl": self.upload_url(run, name)} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}

    def CreateCustomChart(self, entity, chartName, spec, access, **_):
        if (name := f"{entity}/{chartName}") in self.presets:
            raise Refusal(409)
        self.presets[name] = json.loads(spec) | {"access": access}
        return {"createCustomChart": {"chart": {"id": name}}}

    def ArtifactType(self, **_):
        return {"project": None}

    def CreateArtifact(self, **_):
        """Each table also travels as an artifact. The client sends no more of one that is there."""
        artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def CreateArtifactManifest(self, **_):
        return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": {"id": "1"}}}}

    def ClientIDMapping(self, **_):
        return {"clientIDMapping": {"serverID": "1"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            with self.server.lock:
                status, reply = (
                    200,
                    self.server.reply(self.path, body, self.headers["Authorization"]),
                )
        except Refusal as refusal:
            status, reply = refusal.args[0], {"errors": [{"message": str(refusal.args[-1])}]}
        except Exception as error:
            self.server.unknown.append(f"{self.path}: {error!r}")
            status, reply = 400, {}
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_GET = do_POST

    def log_message(self, *details):
        pass
