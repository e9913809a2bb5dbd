"""Just enough of a W&B server, on loopback, for the real SDK. It can be told to misbehave."""

import base64
import gzip
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from wandb_files import Run, by_cell

KEY = "0123456789abcdef" * 2 + "5eedf00d"
ENTITY = "lab"


class Server(ThreadingHTTPServer):
    """`fault(operation)` gives an HTTP status, "slow" for no answer, a float of seconds to wait, or None."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY}
        self.fault = lambda operation: None
        self.operations, self.projects, self.stored, self.views = [], set(), {}, {}
        self.deleted = {}  # for the id of each deleted run, the status with which it is refused
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""

    @property
    def runs(self):
        with self.lock:
            return by_cell(list(self.stored.values()))

    def answer(self, operation, variables):
        project = variables.get("project") or variables.get("projectName")
        if "Viewer" in operation or operation == "GetDefaultEntity":
            viewer = {"id": "u", "entity": ENTITY, "username": ENTITY, "name": "", "email": "", "flags": "{}"}
            return {"viewer": viewer | {"admin": False, "deletedAt": None, "teams": {"edges": []}}}
        if operation == "CreateProject":
            self.projects.add(name := variables["input"]["name"])
            made = {"id": name, "name": name, "entityName": ENTITY, "description": None, "access": None, "views": None}
            return {"result": {"project": made, "model": made, "inserted": True}}
        if operation == "RunResumeStatus":
            return {"model": self._project(project) | {"bucket": self._resumable(project, variables["name"])}}
        if operation == "UpsertBucket":
            return {"upsertBucket": self._upsert_run(project, variables)}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "UpsertView2":
            if project not in self.projects or variables.get("id") not in (None, *self.views):
                raise LookupError("no such project or view")
            if not variables.get("id") and self._views_named(project, variables["name"]):
                raise LookupError("that name is taken")
            view = variables.get("id") or f"view{len(self.operations)}"
            self.views[view] = variables | {"spec": json.loads(variables["spec"])}
            return {"upsertView": {"view": {"id": view, "name": variables["name"]}, "inserted": True}}
        if operation == "View":
            edges = [{"node": view} for view in self._views_named(project, variables["viewName"])]
            return {"project": {"allViews": {"edges": edges}} if project in self.projects else None}
        return {}

    def _views_named(self, project, name):
        return [
            view | {"id": key, "spec": json.dumps(view["spec"])}
            for key, view in self.views.items()
            if (view["projectName"], view["name"]) == (project, name)
        ]

    def _project(self, name):
        return {"id": name, "name": name, "entity": {"id": "e", "name": ENTITY}}

    def _resumable(self, project, name):
        if (run := self.stored.get((project, name))) is None:
            return None
        return {
            "id": f"{project}/{name}",
            "name": name,
            "displayName": run.name,
            "summaryMetrics": json.dumps(run.summary),
            "config": json.dumps({key: {"value": value} for key, value in run.config.items()}),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "tags": run.tags,
            "wandbConfig": '{"t": {}}',
        }

    def _upsert_run(self, project, variables):
        project, name = variables["id"].split("/") if variables.get("id") else (project, variables["name"])
        self.projects.add(project)
        run = self.stored.setdefault((project, name), Run(id=name, project=project))
        run.name, run.group = variables.get("displayName") or run.name, variables.get("groupName") or run.group
        for field in ("tags", "notes", "host", "commit"):
            setattr(run, field, variables.get(field) or getattr(run, field))
        if variables.get("config"):
            run.config = {key: item["value"] for key, item in json.loads(variables["config"]).items()}
        bucket = {"id": f"{project}/{name}", "name": name, "displayName": run.name, "project": self._project(project)}
        return {"bucket": bucket | {"historyLineCount": len(run.history)}, "inserted": True}

    def stream(self, project, name, body):
        """Appends whatever the offset says, so that a row which is sent twice shows."""
        run, files = self.stored[project, name], body.get("files") or {}
        run.history += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run.summary = json.loads(line)
        run.exit_code = body.get("exitcode", 0) if body.get("complete") else None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_PUT(self):
        self._body()
        self._reply(200, {})

    def do_POST(self):
        server, body = self.server, json.loads(self._body())
        streaming = re.fullmatch(r"/files/[^/]+/([^/]+)/([^/]+)/file_stream", self.path)
        operation = "file_stream" if streaming else re.search(r"(?:query|mutation)\s+(\w+)", body["query"])[1]
        server.operations.append(operation)
        fault = server.fault(operation)
        if fault == "slow":
            server.closing.wait()
            return None
        if isinstance(fault, float):
            fault = server.closing.wait(fault)
        if operation == "UpsertBucket" and (name := body["variables"].get("name")) in server.deleted:
            message = f"run {name} was previously created and deleted; try a new run id"
            return self._reply(server.deleted[name], {"errors": [{"message": message}]})
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            fault = 401
        if fault:
            return self._reply(fault, {"errors": [{"message": f"fault {fault} for the key {KEY}"}]})
        try:
            with server.lock:
                if streaming:
                    server.stream(*streaming.groups(), body)
                answer = {} if streaming else {"data": server.answer(operation, body.get("variables") or {})}
        except LookupError as error:
            return self._reply(404, {"errors": [{"message": str(error)}]})
        return self._reply(200, answer)

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        return gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body

    def _reply(self, status, answer):
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def closed_port():
    """A socket that holds a loopback port and refuses every connection to it."""
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held
