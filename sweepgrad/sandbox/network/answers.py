"""What a request that is held back is answered with, so that the script goes on as if it had been sent.

Most clients are content with an empty object. Those of the Hugging Face Hub, MLflow, W&B and buckets read the answer.
"""

import json
import re
import tempfile
import time
import uuid
from typing import NamedTuple
from urllib.parse import parse_qs

from sweepgrad.folder.files import Json
from sweepgrad.sandbox.network.reading import Request

MADE_UP = "900719925474"  # Every id that is given out here begins so. MLflow wants an experiment's to be a number.
HUB_REPOSITORY = re.compile(r"/api/(model|dataset|space)s/(.+)/(preupload|commit)/[^/]+$")
ETAG = f'"{MADE_UP}-1"'  # With a dash, no client takes it for the MD5 of what it sent.


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def is_about_something_made_up(request: Request) -> bool:
    """The real server has never heard of it."""
    return "/mlflow" in request.path and MADE_UP in request.url.geturl() + request.body.decode("latin-1")


def to(request: Request) -> Answer:
    if any(name.startswith("x-amz-") for name in request.headers):
        return _of_s3(request)
    if "x-ms-version" in request.headers:  # Azure's storage
        return Answer(202 if request.method == "DELETE" else 201, {"ETag": ETAG}, b"")
    if "/mlflow/" in request.path:
        fields = _of_mlflow(request)
    elif "createRunFiles" in str(request.fields.get("query")):
        fields = _of_wandb(request)
    else:
        fields = _of_the_hub(request)
    return Answer(200, {"Content-Type": "application/json"}, json.dumps(fields).encode())


def _of_s3(request: Request) -> Answer:
    asked = parse_qs(request.url.query, keep_blank_values=True)
    if "x-amz-copy-source" in request.headers:
        result = "CopyPartResult" if "uploadId" in asked else "CopyObjectResult"
    elif request.method != "POST":
        return Answer(204 if request.method == "DELETE" else 200, {"ETag": ETAG}, b"")
    elif "uploads" in asked:
        result = "InitiateMultipartUploadResult"
    else:
        result = "CompleteMultipartUploadResult" if "uploadId" in asked else "DeleteResult"
    text = f"<{result}><UploadId>{MADE_UP}</UploadId><ETag>{ETAG}</ETag></{result}>"
    return Answer(200, {"Content-Type": "application/xml"}, text.encode())


def _of_wandb(request: Request) -> Json:
    """Where a run's files are to be put. Without that, its client crashes as the run finishes."""
    address = request.url._replace(path="/files", query="").geturl()
    files = [{"name": name, "uploadUrl": address} for name in request.fields.get("variables", {}).get("files", [])]
    return {"data": {"createRunFiles": {"runID": MADE_UP, "uploadHeaders": [], "files": files}}}


def _of_the_hub(request: Request) -> Json:
    fields, origin = request.fields, f"{request.url.scheme}://{request.url.netloc}"
    if request.path.endswith("/api/repos/create"):
        name = f"{fields.get('organization') or 'user'}/{fields.get('name')}"
        return {"url": _repository(origin, fields.get("type"), name)}
    if request.path.endswith("/info/lfs/objects/batch"):  # With no action, a file counts as being there already.
        return {"objects": fields.get("objects", [])}
    if not (found := HUB_REPOSITORY.search(request.path)):
        return {}
    if found[3] == "preupload":
        files = fields.get("files", [])
        return {"files": [{"path": file["path"], "uploadMode": "lfs", "shouldIgnore": False} for file in files]}
    repository, commit = _repository(origin, found[1], found[2]), MADE_UP.ljust(40, "0")
    return {
        "commitUrl": f"{repository}/commit/{commit}",
        "commitOid": commit,
        "pullRequestUrl": f"{repository}/discussions/1",
    }


def _repository(origin: str, kind: str | None, name: str) -> str:
    return f"{origin}/{name}" if kind in (None, "model") else f"{origin}/{kind}s/{name}"


def _of_mlflow(request: Request) -> Json:
    """One answer serves all its calls, since the client skips the fields that it does not expect.

    Artifacts are to go to a temporary folder, so the client copies them there and uploads nothing.
    """
    fields = request.fields
    known = re.search(rf"{MADE_UP}[0-9a-f]{{20}}", request.url.geturl() + str(fields))
    name = known[0] if known else (MADE_UP + uuid.uuid4().hex)[:32]
    experiment = {"experiment_id": str(fields.get("experiment_id", MADE_UP)), "lifecycle_stage": "active"}
    artifacts, now = f"{tempfile.gettempdir()}/mlflow/{name}", round(1000 * time.time())
    run = experiment | {"run_id": name, "run_uuid": name, "run_name": fields.get("run_name") or name}
    run |= {"status": fields.get("status", "RUNNING"), "start_time": now, "artifact_uri": artifacts}
    model = {"model_id": f"m-{name}", "name": fields.get("name", "model"), "artifact_uri": artifacts}
    model |= {"experiment_id": experiment["experiment_id"], "status": "LOGGED_MODEL_READY"}
    return {
        "experiment_id": MADE_UP,
        "experiment": experiment | {"name": MADE_UP, "artifact_location": artifacts},
        "run": {"info": run, "data": {}},
        "run_info": run,
        "model": {"info": model, "data": {}},
        "registered_model": {"name": model["name"]},
        "model_version": {"name": model["name"], "version": MADE_UP, "status": "READY"},
    }
