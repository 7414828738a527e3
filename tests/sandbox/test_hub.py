"""The Hub can be read and not changed, and a user's proxy goes on working. The servers are the test's own."""

import http.server
import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest

from support.remotes import in_thread
from support.sandbox import python
from torchext.sandbox.hub import Skipped

READS = """
from huggingface_hub import HfApi, hf_hub_download
print(open(hf_hub_download("me/model", "weights")).read())
print(*(each.path for each in HfApi().list_repo_tree("me/model")))
print(HfApi().get_paths_info("me/model", "a")[0].size)
"""


class Handler(http.server.BaseHTTPRequestHandler):
    """A Hub that keeps its file in a store, and a proxy that takes every name for `server.behind`."""

    def answer(self):
        self.server.heard.append((self.command, self.path, dict(self.headers)))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, headers, status = urlsplit(self.path), {}, 200
        body = json.dumps([{"type": "file", "path": url.query[-1:] or "a", "size": 7, "oid": "0"}]).encode()
        if "/resolve/" in url.path:
            status, headers = 302, {"Location": f"{self.server.store}/blob?signed", "X-Repo-Commit": "0" * 40}
            headers |= {"X-Linked-Etag": '"1"', "X-Linked-Size": "7"}
        elif url.path == "/blob":
            body = b"weights"
        elif "/tree/" in url.path and "page" not in url.query:
            headers = {"Link": f'<{self.server.url}{url.path}?page=2>; rel="next"'}
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def do_CONNECT(self):
        def copy(source, target):
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        self.server.heard.append((self.command, self.path, dict(self.headers)))
        with socket.create_connection(self.server.behind) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(self.connection, upstream), daemon=True).start()
            copy(upstream, self.connection)

    def log_message(self, *_):
        pass


@contextmanager
def serving(context=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.heard, server.url = [], f"http://127.0.0.1:{server.server_port}"
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True)
    with in_thread(server):
        yield server


@pytest.fixture
def hub(tmp_path):
    with serving() as hub, serving() as store:
        hub.store, hub.stores_server = store.url, store
        hub.env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "dummy", "HF_HOME": str(tmp_path / "hf")}
        hub.env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        yield hub


def test_it_is_read_with_no_flag_and_the_token_goes_to_the_hub_alone(hub, tmp_path):
    done = python(READS, env=hub.env)
    assert (done.output.split()[-4:], done.refused) == (["weights", "e", "2", "7"], set())
    assert {headers["authorization"] for _, path, headers in hub.heard if "me/model" in path} == {
        "Bearer dummy"
    }
    assert "dummy" not in str(hub.stores_server.heard)
    assert not (tmp_path / "hf").exists()


def test_a_push_seems_to_succeed_and_no_change_arrives(hub, tmp_path):
    (tmp_path / "README.md").write_text("# A model")
    code = """
import os, sys, urllib.request
from huggingface_hub import HfApi, create_repo, delete_file, upload_folder
print(create_repo("me/model", exist_ok=True).repo_id, upload_folder(repo_id="me/model", folder_path=".").oid)
file = {"path_or_fileobj": bytes(1 << 24), "path_in_repo": "x"}
HfApi().upload_file(repo_id="me/model", **file, run_as_future=True).result()
delete_file("weights", repo_id="me/model")
HfApi().delete_repo("me/model")
for root in (os.environ["HF_ENDPOINT"], sys.argv[1]):
    for method, path in [
        ("POST", "/api/models/me/model/lfs-files/batch"), ("POST", "/api/buckets/me/bucket/batch"),
        ("POST", "/api/models/me/model/commit/paths-info"),
        ("POST", "/api/models/me/model/paths-info/../commit/main"),
        ("POST", "/me/model.git/git-receive-pack"), ("PUT", "/api/models/me/model/paths-info/main"),
        ("PATCH", "/me/model"),
    ]:
        try:
            urllib.request.urlopen(urllib.request.Request(root + path, b"{}", method=method))
        except OSError:
            pass
"""
    done = python(code, hub.url, env=hub.env, cwd=tmp_path)
    assert "me/model 0\n" in done.output
    assert [each[:2] for each in hub.heard if each[0] not in ("GET", "HEAD")] == []
    assert Skipped("DELETE /api/repos/delete") in done.messages
    assert done.refused == {hub.url.removeprefix("http://")}


def test_behind_a_proxy_the_hub_is_read_and_only_allowed_hosts_are_passed_on(tmp_path):
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    request += " -subj /CN=test -out c -keyout k"
    names = "subjectAltName=DNS:hub.test,DNS:store.test,DNS:data.test"
    subprocess.run([*request.split(), "-addext", names], cwd=tmp_path, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "c", tmp_path / "k")
    code = """
from urllib.request import urlopen
for url, body in [
    ("https://hub.test/me/model/resolve/main/weights", None), ("https://hub.test/me/model", b""),
    ("https://data.test/blob", b""), ("http://data.test/blob", None),
    ("https://other.test/blob", None), ("http://other.test/blob", None),
]:
    try:
        print(urlopen(url, body).read().decode())
    except OSError:
        print("refused")
"""
    with serving(context) as hub, serving() as proxy:
        proxy.behind, hub.url, hub.store = hub.server_address, "https://hub.test", "https://store.test"
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "dummy", "HF_HOME": str(tmp_path / "hf")}
        env |= dict.fromkeys(("https_proxy", "http_proxy"), proxy.url.replace("//", "//me:p%40ss@"))
        env |= {"REQUESTS_CA_BUNDLE": str(tmp_path / "c"), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        done = python(READS + code, env=env, allow="data.test")
    assert done.output.split()[-10:] == [
        "weights",
        "e",
        "2",
        "7",
        "weights",
        "refused",
        "weights",
        "weights",
        "refused",
        "refused",
    ]
    assert done.refused == {"other.test:443", "other.test:80"}
    assert {path for _, path, _ in proxy.heard} == {
        "hub.test:443",
        "store.test:443",
        "data.test:443",
        "http://data.test/blob",
    }
    assert {headers["Proxy-Authorization"] for *_, headers in proxy.heard} == {"Basic bWU6cEBzcw=="}
    assert ("POST", "/me/model") not in [each[:2] for each in hub.heard]
