"""Whatever program a run starts, it may download, and nothing that it sends arrives."""

import json
import os
import select
import shutil
import socket
import socketserver
import sys
import threading

import pytest
import sandboxed
import trustme
from service import Service, serving

from sweepgrad.errors import BadInput
from sweepgrad.sandbox.network.reading import Request, only_reads
from sweepgrad.spec.cell import Cell

CLIENTS = {
    "urllib": """from urllib.request import *
def ask(method): return urlopen(Request(url, None if method == "GET" else b"x" * 5_000_000, method=method)).read()""",
    "requests": """import requests; session = requests.Session()
def ask(method): return session.request(method, url, data=None if method == "GET" else iter([b"x"] * 9)).content""",
    "aiohttp": """import asyncio, aiohttp
async def asking(method):
    async with aiohttp.request(method, url) as answer: return await answer.read()
def ask(method): return asyncio.run(asking(method))""",
    "curl": """import subprocess
def ask(method): return subprocess.check_output(["curl", "-sSf", "-X", method, url])""",
}
ASKING = 'print(*(ask(method).decode() for method in ("GET", "POST", "PUT", "GET", "DELETE", "PATCH")))'


@pytest.fixture
def python(tmp_path):
    def run(code, **options):
        (tmp_path / "script.py").write_text(code)
        return sandboxed.run(f"{sys.executable} script.py", tmp_path, tmp_path / "sweep", **options)

    return run


@pytest.fixture
def service():
    with serving(Service()) as server:
        yield server


@pytest.fixture
def secure(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "trusted")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.setenv(name, str(tmp_path / "trusted"))
    with serving(Service(authority.issue_cert("localhost"))) as server:
        yield server


@pytest.mark.parametrize("kind", ["service", "secure"])
@pytest.mark.parametrize("client", CLIENTS)
def test_reads_arrive_and_writes_are_answered_and_named(request, python, client, kind):
    if client == "curl" and not shutil.which("curl"):
        pytest.skip("curl is not installed.")
    server = request.getfixturevalue(kind)
    ran = python(f'url = "{server.url}/data"\n{CLIENTS[client]}\n{ASKING}')
    assert ran.output == "real {} {} real {} {}\n" and [method for method, *_ in server.requests] == ["GET", "GET"]
    address = f"localhost:{server.server_port}"
    assert f"POST /data to {address}, PUT" in ran.held_back and f"network_allow={address}." in ran.held_back


def test_a_large_download_arrives_whole(python, secure):
    secure.pages["/large"] = (200, {}, os.urandom(2**24))
    ran = python(f'import urllib.request as u; open("got", "wb").write(u.urlopen("{secure.url}/large").read())')
    assert (ran.cell / "files/got").read_bytes() == secure.pages["/large"][2]


def test_a_server_that_the_run_would_not_trust_is_not_trusted_through_the_proxy(python, secure):
    with serving(Service(trustme.CA().issue_cert("localhost"))) as impostor:
        get = f'import requests; print(requests.get("{impostor.url}/data", verify=%s).text)'
        assert "CERTIFICATE_VERIFY_FAILED" in python(get % True, status=1).output and not impostor.requests
        assert python(get % False).output.endswith("real\n")


def test_a_sites_own_proxy_is_used_and_gets_no_write(python, secure):
    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            self.server.asked.append(self.rfile.readline())
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(secure.server_address) as far:
                other = {far: self.connection, self.connection: far}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                    other[source].sendall(data)

    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)) as sites:
        sites.asked, env = [], {"https_proxy": f"http://127.0.0.1:{sites.server_address[1]}", "no_proxy": ""}
        ran = python(f'url = "{secure.url}/data"\n{CLIENTS["requests"]}\n{ASKING}', env=env)
    assert ran.output == "real {} {} real {} {}\n" and not secure.writes
    assert sites.asked == [f"CONNECT localhost:{secure.server_port} HTTP/1.1\r\n".encode()]


@pytest.mark.parametrize(
    ("keys", "arrived"),
    [
        ({"network": "open"}, ["/v1/chat", "/v1/chats", "/models"]),
        ({"network": "open", "is_replay": True}, []),
        ({"network_allow": "localhost:PORT", "is_replay": True}, ["/v1/chat", "/v1/chats", "/models"]),
        ({"network_allow": "127.0.0.1:PORT"}, ["/v1/chat", "/v1/chats", "/models"]),
        ({"network_allow": "localhost:1+HTTPS://LocalHost:PORT/v1/chat/"}, ["/v1/chat"]),
    ],
)
def test_only_what_is_allowed_arrives(python, secure, keys, arrived):
    keys = {
        key: value if value is True else value.replace("PORT", str(secure.server_port)) for key, value in keys.items()
    }
    python(
        f'import requests\nfor path in "/v1/chat", "/v1/chats", "/models": requests.post("{secure.url}" + path)', **keys
    )
    assert [path for _, path in secure.writes] == arrived


@pytest.mark.parametrize("typed", ["8000", "host:port", "*.example.com", "http://"])
def test_an_address_that_is_none_is_refused(typed):
    with pytest.raises(BadInput, match=r"network_allow=.* is not valid: give HOST:PORT"):
        Cell.read({"script": "train.py", "network_allow": typed})


def test_other_protocols_reach_only_the_runs_own_servers(tmp_path, python):
    database, metrics, docker = socket.socket(), socket.socket(type=socket.SOCK_DGRAM), socket.socket(socket.AF_UNIX)
    with database, metrics, docker, socket.socket() as unused:
        for server in (database, metrics, unused):
            server.bind(("127.0.0.1", 0))
        docker.bind(path := f"/proc/self/fd/{(folder := os.open(tmp_path, os.O_PATH))}/docker.sock")
        database.listen()
        docker.listen()
        ran = python(f"""from socket import *
own = create_server(("127.0.0.1", 0))
create_connection(own.getsockname()).send(b"\\0"); print(own.accept()[0].recv(1))
print(socket().connect_ex({unused.getsockname()}), socket(AF_UNIX).connect_ex("docker.sock"))
(client := create_connection({database.getsockname()})).send(b"DEL runs\\r\\n")
try: client.recv(1)
except ConnectionError: pass
socket(type=SOCK_DGRAM).sendto(b"loss:1|g", {metrics.getsockname()})
(connected := socket(type=SOCK_DGRAM)).connect({metrics.getsockname()}); connected.send(b"loss:1|g")
try: socket(type=SOCK_DGRAM).sendmsg([b"loss:1|g"], [], 0, {metrics.getsockname()})
except OSError: pass""")
        os.close(folder)
        assert ran.output == "b'\\x00'\n111 111\n" and not select.select([database, metrics, docker], [], [], 0)[0]
        for held in (os.path.basename(path), f"connection to 127.0.0.1:{database.getsockname()[1]}", "packets to"):
            assert held in ran.held_back


def test_an_allowed_server_may_speak_first(python):
    with socket.create_server(("127.0.0.1", 0)) as mail:
        threading.Thread(target=lambda: mail.accept()[0].sendall(b"220"), daemon=True).start()
        code = f"import socket; print(socket.create_connection({mail.getsockname()}).recv(3))"
        assert python(code, network_allow="localhost").output == "b'220'\n"


def test_the_name_of_what_was_held_back_holds_no_secret(python, service):
    ran = python(f'import requests; requests.post("{service.url}/api/webhooks/1234/k3Zq8Vw1?key=hunter2")')
    assert "POST /api/webhooks/.../... to" in ran.held_back


@pytest.mark.parametrize(
    ("line", "body", "reads"),
    [
        ("GET https://huggingface.co/webhooks-explorers/model/resolve/main/hook.json", "", True),
        ("POST https://huggingface.co/api/datasets/a/b/paths-info/main", "", True),
        ("POST https://huggingface.co/api/models/a/b/commit/main", "", False),
        ("POST https://example.com/a.git/git-upload-pack", "", True),
        ("POST https://example.com/a.git/git-receive-pack", "", False),
        ("POST https://example.com/a.git/info/lfs/objects/batch", '{"operation": "download"}', True),
        ("POST https://example.com/a.git/info/lfs/objects/batch", '{"operation": "upload"}', False),
        ("POST https://example.com/graphql", '{"query": " query Artifact { id }"}', True),
        ("POST https://example.com/graphql", '{"query": "query A { id } mutation B { id }"}', False),
        ("GET https://api.telegram.org/bot12345:abc/sendMessage?text=done", "", False),
        ("GET https://example.com/api/webhooks/1/abc", "", False),
    ],
)
def test_a_request_is_a_read_by_what_it_does(line, body, reads):
    from urllib.parse import urlsplit

    method, url = line.split()
    assert only_reads(Request(method, urlsplit(url), body.encode())) == reads


def test_mlflow_logs_a_whole_run_and_its_server_gets_none_of_it(python, service):
    code = f"""import mlflow
mlflow.set_tracking_uri("{service.url}"); mlflow.set_experiment("new")
with mlflow.start_run(run_name="outer") as run:
    mlflow.log_params(dict(lr=1)); mlflow.log_metric("loss", 1, step=2); mlflow.set_tag("a", "b")
    mlflow.log_artifact("script.py"); mlflow.log_dict(dict(a=1), "a.json")
    with mlflow.start_run(nested=True): mlflow.log_metrics(dict(a=1))
print("ended", mlflow.get_run(run.info.run_id).info.run_id == run.info.run_id)"""
    ran = python(code)
    assert ran.output.endswith("ended True\n") and not service.writes and "mlflow/runs/create" in ran.held_back


def test_uploads_to_a_bucket_go_on_and_it_gets_none(python, service):
    code = f"""import boto3, io
s3 = boto3.client("s3", "here", endpoint_url="{service.url}", aws_access_key_id="a", aws_secret_access_key="b")
for size in 9, 9_000_000: s3.upload_fileobj(io.BytesIO(bytes(size)), "runs", "last.pt")
s3.copy_object(Bucket="runs", Key="best.pt", CopySource="runs/last.pt"); s3.delete_object(Bucket="runs", Key="old.pt")
s3.delete_objects(Bucket="runs", Delete=dict(Objects=[dict(Key="older.pt")]))"""
    ran = python(code, env={"AWS_EC2_METADATA_DISABLED": "true"})
    assert not service.requests and "PUT /runs/" in ran.held_back


def test_a_wandb_run_that_insists_on_being_online_finishes_and_its_server_gets_only_queries(python, service):
    service.otherwise = (200, {}, b'{"data": {"viewer": {"id": "1", "entity": "me", "username": "me"}}}')
    code = (
        'import wandb; run = wandb.init(mode="online", project="p"); run.log(dict(a=1)); run.finish(); print("ended")'
    )
    ran = python(code, env={"WANDB_BASE_URL": service.url, "WANDB_API_KEY": "a" * 40})
    assert ran.output.endswith("ended\n") and "POST /graphql" in ran.held_back
    assert {json.loads(body)["query"].split()[0] for _, _, body in service.requests} == {"query"}
