import base64
import contextlib
import hashlib
import http.server
import os
import socket
import threading

import pytest

from support.remotes import (
    QUOTED,
    SECRET,
    in_thread,
    minio,
    served,
    slow_link,
)
from support.remotes import only_loopback as only_loopback
from support.stores import cli, contents, flip, in_processes, key, make_pack
from torchext import settings
from torchext.cli.main import main
from torchext.errors import PackError, UnsupportedError, UsageError
from torchext.redaction import redact_url
from torchext.store import Cache, Pack, Store, remote
from torchext.store.address import PackAddress
from torchext.store.locks import Patience


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_HEAD(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers["Authorization"]))
        if server.fault == "silent":
            server.closing.wait()
        elif isinstance(server.fault, int):
            self.send_error(server.fault)
        else:
            self.send_response(200)
            self.send_header("Content-Length", str(len(server.body)))
            self.send_header("ETag", hashlib.sha256(server.body).hexdigest())
            self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        server = self.server
        if server.fault is None:
            self.wfile.write(server.body)
        elif server.fault == "cut":
            self.wfile.write(server.body[:1000])
        elif server.fault == "slow":
            for start in range(0, len(server.body), 100):
                server.closing.wait(400 / len(server.body))  # four seconds in all
                self.wfile.write(server.body[start : start + 100])
        elif server.fault == "trickle":
            with contextlib.suppress(OSError):
                while not server.closing.wait(0.15):
                    self.wfile.write(b"P")

    def do_PUT(self):
        self.server.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.end_headers()


@pytest.fixture
def pack(tmp_path):
    return Pack(make_pack(tmp_path / "model.pack"))


@pytest.fixture
def web(pack):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.body, server.fault, server.requests = pack.path.read_bytes(), None, []
    server.closing = threading.Event()
    server.downloads = lambda: [method for method, _, _ in server.requests].count("GET")
    with in_thread(server) as address:
        server.url = f"http://{address}/model.pack"
        yield server
        server.closing.set()


@pytest.fixture
def always_ask(monkeypatch):
    monkeypatch.setattr(remote, "FRESH_SECONDS", 0)


def test_a_nodes_ranks_fetch_once(web, pack, monkeypatch):
    monkeypatch.setenv(settings.PACKS, web.url)
    assert in_processes(8, lambda _: served(None)) == [contents(pack)] * 8
    assert [method for method, _, _ in web.requests] == ["HEAD", "GET"]


def test_a_copy_serves_until_the_remote_changes_and_while_it_is_down(web, pack, tmp_path, always_ask, caplog):
    assert served(web.url) == served(web.url) == contents(pack)
    assert web.downloads() == 1
    newer = Pack(make_pack(tmp_path / "newer", ["c"]))
    web.body = newer.path.read_bytes()
    assert served(web.url) == contents(newer)
    web.fault = 503
    assert served(web.url) == contents(newer)
    assert "fetched earlier" in caplog.text


def test_a_pinned_pack_is_checked_and_then_needs_no_network(web, pack, always_ask, cache):
    with pytest.raises(PackError, match=f"found  sha256={pack.sha256()}"):
        served(f"{web.url}#sha256={key('another')}")
    assert not list(cache.path.glob("v1/remotes/*.pack*"))
    pinned = f"{web.url}#sha256={pack.sha256()}"
    served(pinned)
    web.requests.clear()
    assert (served(pinned), web.requests) == (contents(pack), [])


def test_a_damaged_copy_is_fetched_again(web, pack):
    (copy,) = Store.open(web.url).packs
    flip(copy.path, next(copy.records()).place.data_offset)
    assert None in contents(copy).values()
    assert served(web.url) == contents(pack)


def test_an_unwritable_cache_does_not_stop_a_fetch(web, pack):
    assert contents(Store.open(web.url, cache_dir=pack.path / "cache", strict=True)) == contents(pack)


@pytest.mark.parametrize(
    ("fault", "patience", "cause"),
    [
        (404, Patience(30, 240), "not found"),
        (403, Patience(30, 240), "403"),
        ("cut", Patience(30, 240), "not completed"),
        ("altered", Patience(30, 240), "altered"),
        ("silent", Patience(2, 60), "no progress for"),
        ("trickle", Patience(60, 3), "did not finish in 3 s\n  hint: TORCHEXT_FETCH_TIMEOUT"),
    ],
)
def test_a_failing_remote_is_waited_for_once_and_leaks_nothing(
    web, cache, monkeypatch, caplog, capfd, fault, patience, cause
):
    monkeypatch.setattr(remote, "NODE_SILENCE", patience.silent)
    monkeypatch.setenv(settings.FETCH_TIMEOUT, str(patience.total))
    if fault == "altered":
        web.body = web.body[:10] + b"!" + web.body[11:]
    else:
        web.fault = fault
    url = web.url.replace("//", f"//deployer:{QUOTED}@") + f"?X-Amz-Signature={QUOTED}"
    store = Store.open(url)
    assert (store.packs, store.get("kernels", key("a"))) == ((), None)
    assert cause in caplog.text

    with pytest.raises(PackError, match=f"(?s){cause.splitlines()[0]}.*asked again") as raised:
        Store.open(url, strict=True)
    assert not list(cache.path.glob("v1/remotes/*.pack*"))
    written = [f"{path} {path.read_text()}" for path in cache.path.rglob("*") if path.is_file()]
    everything = " ".join([caplog.text, str(raised.value), *capfd.readouterr(), *written])
    assert "s3cr3t" not in everything
    assert "deployer" not in everything


def test_the_other_ranks_wait_for_as_long_as_the_download_may_take(web, pack, monkeypatch):
    web.fault = "slow"
    monkeypatch.setattr(Cache, "patience", Patience(total=1))
    assert in_processes(3, lambda _: served(web.url)) == [contents(pack)] * 3
    assert web.downloads() == 1


@pytest.mark.parametrize("value", ["30m", "0", "-1", "nan"])
def test_a_bound_that_is_no_number_of_seconds_is_named(web, monkeypatch, value):
    monkeypatch.setenv(settings.FETCH_TIMEOUT, value)
    with pytest.raises(UsageError, match=f"TORCHEXT_FETCH_TIMEOUT is '{value}'"):
        served(web.url)


def test_a_server_that_is_not_listening_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(PackError, match="Cannot connect"):
            served(f"http://127.0.0.1:{reserved.getsockname()[1]}/model.pack")


def test_an_unknown_scheme_is_unsupported():
    with pytest.raises(UnsupportedError, match="knows no htp://"):
        served("htp://127.0.0.1/model.pack")


def test_push_and_pull_over_http_send_credentials_and_show_none(web, pack, tmp_path, capsys):
    web.body = b""
    url = web.url.replace("//", f"//deployer:{QUOTED}@")
    (tmp_path / "out").mkdir()
    pushed = cli(capsys, "pack", "push", pack.path, url)
    pulled = cli(capsys, "pack", "pull", f"{url}?sig={QUOTED}%3a", "-o", tmp_path / "out")
    assert pushed[1]["sha256"] == pulled[1]["sha256"] == Pack(tmp_path / "out/model.pack").sha256()
    basic = "Basic " + base64.b64encode(f"deployer:{SECRET}".encode()).decode()
    assert web.requests[-1] == ("GET", f"/model.pack?sig={QUOTED}%3a", basic)
    assert "s3cr3t" not in str((pushed, pulled))


def test_a_push_says_that_it_replaced_a_file(web, pack, capsys):
    assert main(["pack", "push", str(pack.path), web.url]) == 0
    assert f"took the place of the file that was at {web.url}" in capsys.readouterr().err


def test_a_failed_pull_keeps_the_old_file_and_a_damaged_pack_is_not_pushed(web, pack, capsys):
    web.fault, before = "cut", pack.path.read_bytes()
    assert cli(capsys, "pack", "pull", web.url, "-o", pack.path)[0] == 1
    assert (pack.path.read_bytes(), os.listdir(pack.path.parent)) == (before, ["model.pack"])
    flip(pack.path, 200)
    assert (cli(capsys, "pack", "push", pack.path, web.url)[0], web.body) == (1, before)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/model.pack", "s3://bucket/model.pack"),
        ("s3://KEY:se/cr+et@bucket/model.pack", "s3://***@bucket/model.pack"),
        ("https://me:p@ss#word@host.test/p", "https://***@host.test/p"),
        ("https://host.test/p?sig=secret", "https://host.test/p?***"),
        ("https://me:se?cret@host.test/p", "https://***"),
        ("https://host.test/p?user=a@b&sig=secret", "https://***"),
        ("simplecache::https://me:secret@host.test/p", "simplecache::https://***@host.test/p"),
        ("https:/me:secret@host.test/p", "https:/***@host.test/p"),
        ("packs/a@b?.pack", "packs/a@b?.pack"),
    ],
)
def test_credentials_are_hidden_however_they_are_spelt(url, shown):
    assert redact_url(url) == shown
    assert "secret" not in repr(PackAddress.parse(url))


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with minio(tmp_path, monkeypatch, SECRET) as address:
        yield address


@pytest.mark.slow
def test_a_large_pack_on_a_slow_link_to_s3_is_waited_for(s3, tmp_path, capsys, monkeypatch, caplog):
    pack = Pack(make_pack(tmp_path / "p", more=[("helpers", key(0), os.urandom(60 << 20))]))
    monkeypatch.setattr(remote, "NODE_SILENCE", 3)
    monkeypatch.setattr(remote, "_COMMAND_PATIENCE", Patience(3, 120))
    with slow_link(s3, 8 << 20) as near:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{near}")
        assert cli(capsys, "pack", "push", pack.path, "s3://fleet/big.pack")[0] == 0
        assert served("s3://fleet/big.pack") == contents(pack)
    assert "still fetching s3://fleet/big.pack" in caplog.text


def test_a_pack_travels_through_a_real_s3_server(s3, pack, tmp_path, capsys, monkeypatch):
    code, pushed = cli(capsys, "pack", "push", pack.path, "s3://fleet/packs/")
    assert (code, pushed["pack"]) == (0, "s3://fleet/packs/model.pack")
    assert served(f"{pushed['pack']}#sha256={pushed['sha256']}") == contents(pack)

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the password")
    with pytest.raises(PackError, match="PermissionError"):
        served(pushed["pack"])
    with_credentials = f"s3://deployer:{QUOTED}@fleet/packs/model.pack"
    code, pulled = cli(capsys, "pack", "pull", with_credentials, "-o", tmp_path / "pulled")
    assert (code, pulled["sha256"]) == (0, pack.sha256())


def test_a_pack_travels_through_signed_urls(s3, pack, capsys):
    import botocore.config
    import botocore.session

    config = botocore.config.Config(signature_version="s3v4")
    client = botocore.session.Session().create_client("s3", "us-east-1", config=config)
    where = {"Bucket": "fleet", "Key": "my model+1.pack"}
    put, get = (client.generate_presigned_url(f"{verb}_object", where) for verb in ("put", "get"))
    code, pushed = cli(capsys, "pack", "push", pack.path, put)
    assert (code, "Signature" in str(pushed)) == (0, False)
    assert served(get) == contents(pack)
