"""Real servers on loopback, and a slow link to them."""

import base64
import contextlib
import http.client
import http.server
import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from functools import partial
from urllib.parse import parse_qs, urlparse
from urllib.request import urlopen

import pytest

from support.stores import TIMEOUT, contents
from torchext.store import Store

USER, SECRET = "deployer", "s3cr3t/Pa55+word"
QUOTED = "s3cr3t%2FPa55%2Bword"
AUTH = base64.b64encode(f"{USER}:{SECRET}".encode()).decode()
_BCRYPT = "$2y$04$abcdefghijklmnopqrstuuKDIgybYU6tl0arqL6Y4PZdjCbx1PPOq"  # of SECRET


def served(url):
    return contents(Store.open(url, strict=True))


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "FSSPEC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "FSSPEC_CONFIG_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    (tmp_path.with_suffix(".docker")).mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path.with_suffix(".docker")))
    docker_config()


def docker_config(**config):
    with open(f"{os.environ['DOCKER_CONFIG']}/config.json", "w") as file:
        json.dump(config, file)


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def free_address(host="127.0.0.1"):
    with socket.socket() as probe:
        probe.bind((host, 0))
        return f"{host}:{probe.getsockname()[1]}"


def connect(address):
    return socket.create_connection(tuple(address.split(":")))


@contextlib.contextmanager
def started(command, is_ready, **options):
    with subprocess.Popen(command, **options) as server:
        try:
            deadline = time.monotonic() + TIMEOUT
            while True:
                with contextlib.suppress(OSError), is_ready():
                    break
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            yield
        finally:
            server.kill()


@contextlib.contextmanager
def in_thread(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()


@contextlib.contextmanager
def minio(directory, monkeypatch, secret):
    """With an empty bucket named fleet."""
    address = free_address()
    (directory / "data/fleet").mkdir(parents=True)
    quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    account = {"MINIO_ROOT_USER": "deployer", "MINIO_ROOT_PASSWORD": secret, "MINIO_CI_CD": "on"}
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "deployer")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    command = [program("minio"), "server", "--quiet", "--address", address, directory / "data"]
    is_ready = partial(urlopen, f"http://{address}/minio/health/cluster", timeout=5)
    with started(command, is_ready, env={"HOME": str(directory), **quiet, **account}):
        yield address


@contextlib.contextmanager
def registry(directory, login=None, tls=False):
    """Docker's own. `login` is None, "basic" or "token". Its certificate is `directory`/cert.pem."""
    address = free_address("127.0.0.2" if tls else "127.0.0.1")
    key, certificate = str(directory / "key.pem"), str(directory / "cert.pem")
    storage = {"filesystem": {"rootdirectory": str(directory / "registry")}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": address}}
    if tls or login == "token":
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.2"
        _openssl(*request.split(), "-keyout", key, "-out", certificate)
    if tls:
        config["http"]["tls"] = {"certificate": certificate, "key": key}
    with contextlib.ExitStack() as stack:
        if login == "basic":
            (directory / "htpasswd").write_text(f"{USER}:{_BCRYPT}\n")
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(directory / "htpasswd")}}
        elif login == "token":
            realm = f"http://{stack.enter_context(_issuer(key, certificate))}/token"
            names = {"service": "test", "issuer": "test"}
            config["auth"] = {"token": {"realm": realm, "rootcertbundle": certificate, **names}}
        (directory / "registry.json").write_text(json.dumps(config))
        command = [program("docker-registry"), "serve", directory / "registry.json"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with started(command, lambda: connect(address), env={"OTEL_TRACES_EXPORTER": "none"}, **quiet):
            yield address


def _openssl(*arguments, data=b""):
    return subprocess.run(
        [program("openssl"), *arguments], input=data, capture_output=True, check=True
    ).stdout


def _issuer(key, certificate):
    """Its tokens hold just the scope that was asked for, and nothing without the password."""
    chain = [base64.b64encode(_openssl("x509", "-in", certificate, "-outform", "DER")).decode()]

    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    class Issuer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            kind, name, actions = parse_qs(urlparse(self.path).query)["scope"][0].split(":")
            actions = actions.split(",") if self.headers["Authorization"] == f"Basic {AUTH}" else []
            access = [{"type": kind, "name": name, "actions": actions}]
            claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 300, "access": access}
            parts = ({"typ": "JWT", "alg": "RS256", "x5c": chain}, claims)
            signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
            token = signed + b"." + encode(_openssl("dgst", "-sha256", "-sign", key, data=signed))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": token.decode()}).encode())

    return in_thread(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Issuer))


@contextlib.contextmanager
def flaky(address, faults):
    """Passes requests on to `address`. Gives its own address, and the list of requests that it has had.

    `faults` is a list of (pattern, fault), and a request uses up the first whose pattern it matches. A fault
    is a status with its headers, or "drop" for no answer, or "cut" for half of one.
    """
    seen = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def answer(self):
            seen.append(line := f"{self.command} {self.path} {self.headers.get('Range', '')}".strip())
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            at = next((at for at, (pattern, _) in enumerate(faults) if re.match(pattern, line)), None)
            fault = None if at is None else faults.pop(at)[1]
            if fault == "drop":
                return
            if isinstance(fault, tuple):
                status, headers, data = *fault, b""
            else:
                with contextlib.closing(http.client.HTTPConnection(address)) as far:
                    far.request(self.command, self.path, body, dict(self.headers))
                    got = far.getresponse()
                    status, headers, data = got.status, got.headers, got.read()
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

        do_GET = do_HEAD = do_POST = do_PUT = answer

    with in_thread(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as near:
        yield near, seen


def slow_link(address, bytes_a_second):
    """Passes connections on to `address`. Together they get that rate, and small buffers hide none of it."""
    line = threading.Lock()

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                with line:
                    time.sleep(len(data) / bytes_a_second)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Link(socketserver.BaseRequestHandler):
        def handle(self):
            with connect(address) as far:
                threading.Thread(target=copy, args=(far, self.request), daemon=True).start()
                copy(self.request, far)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Link)
    server.daemon_threads = True
    server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    return in_thread(server)
