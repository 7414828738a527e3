import json
import os
import re
import urllib.request

import pytest

from support.remotes import AUTH, QUOTED, SECRET, USER, docker_config, registry, served, slow_link
from support.remotes import only_loopback as only_loopback
from support.stores import cli, contents, flip, key, make_pack
from torchext import settings
from torchext.cli.main import main
from torchext.errors import PackError
from torchext.redaction import redact, redact_url
from torchext.store import Pack, remote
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
