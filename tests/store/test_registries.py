import email.utils
import importlib
import json
import os
import re
import time
import tracemalloc
import urllib.request
from types import SimpleNamespace

import fsspec
import pytest
import requests

from support.remotes import AUTH, QUOTED, SECRET, USER, docker_config, flaky, registry, served, slow_link
from support.remotes import only_loopback as only_loopback
from support.stores import cli, contents, flip, key, make_pack
from torchext import settings
from torchext.cli.main import main
from torchext.errors import PackError
from torchext.redaction import redact, redact_url
from torchext.store import Pack, remote, retries, transfer
from torchext.store.address import PackAddress
from torchext.store.locks import Patience


@pytest.fixture
def pack(tmp_path):
    return Pack(make_pack(tmp_path / "job.pack"))


@pytest.fixture(autouse=True)
def _always_ask(monkeypatch):
    monkeypatch.setattr(remote, "FRESH_SECONDS", 0)


def blob(directory, digest):
    return directory / f"registry/docker/registry/v2/blobs/sha256/{digest[:2]}/{digest}/data"


def test_a_tag_follows_each_push_and_a_digest_does_not(pack, tmp_path, capsys, monkeypatch, caplog):
    newer = Pack(make_pack(tmp_path / "newer.pack", ["c"]))
    with registry(tmp_path) as address:
        url = f"oci://{address}/fleet/job:v1"
        code, pushed = cli(capsys, "pack", "push", pack.path, url)
        assert (code, pushed["pack"], pushed["sha256"]) == (0, url, pack.sha256())
        accept = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
        request = urllib.request.Request(f"http://{address}/v2/fleet/job/manifests/v1", headers=accept)
        with urllib.request.urlopen(request) as answer:
            assert pushed["pinned"] == f"oci://{address}/fleet/job@{answer.headers['Docker-Content-Digest']}"
            assert json.load(answer)["layers"][0]["digest"] == f"sha256:{pack.sha256()}"
        monkeypatch.setenv(settings.PACKS, url)
        assert served(None) == contents(pack)
        layer = blob(tmp_path, pack.sha256())
        layer.rename(tmp_path / "hidden")
        assert (served(None), caplog.text) == (contents(pack), "")  # an unchanged tag costs no download
        (tmp_path / "hidden").rename(layer)

        assert main(["pack", "push", str(newer.path), url]) == 0
        assert f"took the place of {pushed['pinned']}\n" in capsys.readouterr().err
        assert (served(None), served(pushed["pinned"])) == (contents(newer), contents(pack))
        with pytest.raises(PackError, match="not the pack that was pinned"):
            served(f"{url}#sha256={pack.sha256()}")
        (tmp_path / "out").mkdir()
        assert cli(capsys, "pack", "pull", pushed["pinned"], "-o", tmp_path / "out")[0] == 0
        assert (tmp_path / "out/job.pack").read_bytes() == pack.path.read_bytes()
    assert (served(pushed["pinned"]), caplog.text) == (contents(pack), "")  # with no network
    assert served(url) == contents(newer)
    assert "fetched earlier" in caplog.text


def test_a_registry_that_sends_other_bytes_is_found_out(pack, tmp_path, capsys):
    other = Pack(make_pack(tmp_path / "other.pack", ["c"]))
    with registry(tmp_path) as address:
        pinned = cli(capsys, "pack", "push", pack.path, f"oci://{address}/job")[1]["pinned"]
        flip(blob(tmp_path, pack.sha256()), 200)
        with pytest.raises(PackError, match="sent another layer"):
            served(pinned)
        swapped = cli(capsys, "pack", "push", other.path, f"oci://{address}/job")[1]["pinned"]
        blob(tmp_path, pinned[-64:]).write_bytes(blob(tmp_path, swapped[-64:]).read_bytes())
        with pytest.raises(PackError, match="sent another manifest"):
            served(pinned)


def test_what_is_absent_or_no_pack_is_named(pack, tmp_path, capsys):
    with registry(tmp_path) as address:
        pinned = cli(capsys, "pack", "push", pack.path, f"oci://{address}/job")[1]["pinned"]
        with pytest.raises(PackError, match=r"(?s)job:v2.*404 Not Found"):
            served(f"oci://{address}/job:v2")
        image = re.sub(rb"torchext\.pack|\.pack", b"other", blob(tmp_path, pinned[-64:]).read_bytes())
        kind = {"Content-Type": "application/vnd.oci.image.manifest.v1+json"}
        put = urllib.request.Request(f"http://{address}/v2/job/manifests/image", image, kind, method="PUT")
        urllib.request.urlopen(put).close()
        with pytest.raises(PackError, match="it holds 0 packs"):
            served(f"oci://{address}/job:image")


@pytest.mark.parametrize("login", ["basic", "token"])
def test_dockers_credentials_are_used_and_never_shown(login, pack, tmp_path, capsys, monkeypatch):
    with registry(tmp_path, login) as address:
        url = f"oci://{address}/job:v1"
        code, refused = cli(capsys, "pack", "push", pack.path, url.replace("//", f"//{USER}:wrong-s3cr3t@"))
        assert (code, "docker login" in refused["error"]["hint"], "s3cr3t" in str(refused)) == (
            1,
            True,
            False,
        )
        docker_config(auths={f"https://{address}": {"auth": AUTH}})
        assert cli(capsys, "pack", "push", pack.path, url)[0] == 0

        helper = tmp_path / "docker-credential-fleet"
        helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': SECRET})}'\n")
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        docker_config(credHelpers={address: "fleet"})
        assert served(url) == contents(pack)

        docker_config()
        assert cli(capsys, "pack", "pull", url, "-o", tmp_path / "pulled")[0] == 1
        with_password = url.replace("//", f"//{USER}:{QUOTED}@")
        code, pulled = cli(capsys, "pack", "pull", with_password, "-o", tmp_path / "pulled")
        assert (code, "s3cr3t" in str(pulled)) == (0, False)


def test_any_other_host_must_prove_itself_by_tls(pack, tmp_path, capsys, monkeypatch):
    with registry(tmp_path, tls=True) as address:
        code, refused = cli(capsys, "pack", "push", pack.path, f"oci://{address}/job")
        assert (code, "CERTIFICATE_VERIFY_FAILED" in str(refused)) == (1, True)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "cert.pem"))
        assert cli(capsys, "pack", "push", pack.path, f"oci://{address}/job")[0] == 0
        assert served(f"oci://{address}/job:latest") == contents(pack)


@pytest.fixture
def pauses(monkeypatch):
    """For a transfer in this process: its sleeps are listed, and take no time."""
    slept = []
    clock = SimpleNamespace(time=time.time, monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr(retries, "time", clock)
    return slept


def upload(path, url):
    return transfer.upload(path, PackAddress.parse(url), fsspec.Callback())


def download(url, path):
    transfer.download(str(path), None, PackAddress.parse(url), fsspec.Callback())
    return path.read_bytes()


@pytest.mark.parametrize("fault", ["drop", (429, {}), (500, {}), (503, {})])
def test_each_request_of_a_push_and_a_pull_is_tried_again(fault, pack, tmp_path, pauses):
    steps = ["HEAD .*/blobs", "POST", f"PUT .*{pack.sha256()}", "HEAD .*/manifests", "PUT .*/manifests"]
    faults = [(step, fault) for step in (*steps, "GET .*/manifests", "GET .*/blobs")]
    with registry(tmp_path, "basic") as address, flaky(address, faults) as (near, _):
        upload(pack.path, url := f"oci://{USER}:{QUOTED}@{near}/job")
        assert (download(url, tmp_path / "pulled"), faults) == (pack.path.read_bytes(), [])


def test_a_cut_download_goes_on_where_it_was(tmp_path, pauses):
    (file := tmp_path / "large.pack").write_bytes(os.urandom(1 << 20))
    with registry(tmp_path) as address, flaky(address, [("GET .*/blobs", "cut")] * 2) as (near, seen):
        upload(file, f"oci://{address}/job")
        assert download(f"oci://{near}/job", tmp_path / "pulled") == file.read_bytes()
    assert [line.split()[2:] for line in seen[1:]] == [[], [f"bytes={1 << 19}-"], [f"bytes={3 << 18}-"]]


def test_a_busy_issuer_of_tokens_is_no_wrong_password(pack, tmp_path, pauses):
    faults = [("GET /token", (503, {}))]
    with registry(tmp_path) as address, flaky(address, faults) as (near, _):
        faults.append(("GET /v2", (401, {"WWW-Authenticate": f'Bearer realm="http://{near}/token"'})))
        upload(pack.path, f"oci://{address}/job")
        assert (download(f"oci://{near}/job", tmp_path / "pulled"), faults) == (pack.path.read_bytes(), [])


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_out_with_signs_of_life(as_date, pauses):
    answers, signs = [requests.Response(), None], []
    answers[0].status_code, answers[0]._content = 429, b""
    answers[0].headers["Retry-After"] = (
        email.utils.formatdate(time.time() + 55, usegmt=True) if as_date else "50"
    )

    def step():
        if (answer := answers.pop(0)) is not None:
            raise retries.refusal(answer)

    retries.Retries(requests.Session(), lambda: signs.append(sum(pauses))).run(step)
    assert (answers, 45 < sum(pauses) < 57, max(pauses), len(signs)) == ([], True, 1, len(pauses))


@pytest.mark.parametrize(("status", "attempts"), [(500, 5), (403, 1), (404, 1)])
def test_only_what_may_pass_is_tried_again_and_not_for_ever(status, attempts, tmp_path, pauses):
    with flaky(None, [("", (status, {}))] * 9) as (near, seen), pytest.raises(PackError, match=str(status)):
        download(f"oci://{near}/job", tmp_path / "pulled")
    assert len(seen) == attempts


def test_a_node_remembers_a_failure_for_as_long_as_it_is_likely_to_last(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FRESH_SECONDS", 60)

    def fails_after(seconds, url):
        monkeypatch.setattr(remote, "time", SimpleNamespace(time=lambda: seconds, monotonic=time.monotonic))
        try:
            return served(url) != contents(pack)
        except PackError:
            return True

    faults = [("GET .*/busy", (429, {"Retry-After": "600"})), ("GET .*/absent", (404, {}))]
    with registry(tmp_path) as address, flaky(address, faults) as (near, seen):
        for tag, pause in (("busy", 600), ("absent", 60)):
            upload(pack.path, f"oci://{address}/job:{tag}")
            failed = [
                fails_after(1000 + each, f"oci://{near}/job:{tag}") for each in (0, pause - 1, pause + 1)
            ]
            assert (failed, sum(tag in line for line in seen)) == ([True, True, False], 2)
    url = f"oci://{near}/job:v1"  # nothing listens there now
    assert fails_after(1000, url)
    for seconds, is_remembered in ((1004, True), (1006, False)):
        monkeypatch.setattr(
            remote, "time", SimpleNamespace(time=lambda s=seconds: s, monotonic=time.monotonic)
        )
        with pytest.raises(PackError) as raised:
            served(url)
        assert ("asked again" in str(raised.value)) == is_remembered


def test_a_push_does_not_hold_the_pack_in_memory(tmp_path):
    (file := tmp_path / "large.pack").write_bytes(bytes(32 << 20))
    with registry(tmp_path) as address:
        importlib.import_module("torchext.store.registry")
        tracemalloc.start()
        try:
            upload(file, f"oci://{address}/job")
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.slow
def test_a_slow_push_and_a_slow_pull_are_no_stalled_ones(tmp_path, capsys, monkeypatch):
    pack = Pack(make_pack(tmp_path / "p", more=[("helpers", key(0), os.urandom(900_000))]))
    monkeypatch.setattr(remote, "NODE_SILENCE", 3)
    monkeypatch.setattr(remote, "_COMMAND_PATIENCE", Patience(3, 120))
    with registry(tmp_path) as address, slow_link(address, 120_000) as near:
        assert cli(capsys, "pack", "push", pack.path, f"oci://{near}/job")[0] == 0
        assert served(f"oci://{near}/job") == contents(pack)


@pytest.mark.parametrize(
    "name",
    ["job:v1", "127.0.0.1:9/Job", "127.0.0.1:9/../job", "127.0.0.1:9/job@sha256:12", "127.0.0.1:9/a:b:c"],
)
def test_a_malformed_name_is_refused_before_any_request(name, pack, capsys):
    for arguments in (["push", pack.path, f"oci://{name}"], ["pull", f"oci://{name}"]):
        code, report = cli(capsys, "pack", *arguments)
        assert (code, report["error"]["message"]) == (2, f"oci://{name} does not name a pack in a registry")


def test_a_digest_is_not_pushed_to_and_is_no_secret(pack, capsys):
    url = f"oci://127.0.0.1:9/fleet/job:v1@sha256:{key(0)}"
    assert cli(capsys, "pack", "push", pack.path, url)[0] == 2
    assert (redact_url(url), redact(f"no {url}", url)) == (url, f"no {url}")
    assert redact_url(url.replace("//", "//me:p@ss@")) == url.replace("//", "//***@")
    assert settings.split_packs(f"a.pack,{url},b.pack") == ["a.pack", url, "b.pack"]
