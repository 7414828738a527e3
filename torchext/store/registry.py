"""Packs in OCI registries: an artifact whose one layer is the pack. Only a transfer's child imports this."""

import hashlib
import io
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import docker.auth
import oras.container
import oras.defaults
import oras.oci
import oras.provider
import oras.utils

from torchext.errors import PackError
from torchext.store.address import OciReference
from torchext.store.retries import Retries, refusal

_CONFIG = "application/vnd.torchext.pack.config.v1+json"
_LAYER = "application/vnd.torchext.pack.v1+zip"
_TITLE = oras.defaults.annotation_title
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_LOG_IN = "`docker login` gives credentials; DOCKER_CONFIG names the folder of their config.json"


class _Client(oras.provider.Registry):  # type: ignore[misc]
    def __init__(self, reference: OciReference, callback: Any) -> None:
        host = "registry-1.docker.io" if reference.registry == "docker.io" else reference.registry
        is_plain = host in _LOOPBACK or host.rpartition(":")[0] in _LOOPBACK
        super().__init__(insecure=is_plain)
        self.retrying, self._callback = Retries(self.session, callback.call).run, callback
        version = f"@{reference.digest}" if reference.digest else f":{reference.tag}"
        self.artifact = oras.container.Container(f"any.host/{reference.repository}{version}")
        self.artifact.registry = host  # oras would take a host without a dot for part of the name
        account = docker.auth.load_config().resolve_authconfig(reference.registry) or {}
        account = {name.lower(): value for name, value in account.items()}
        self._account = reference.account or (account.get("username"), account.get("password"))
        if all(self._account):
            self.auth.set_basic_auth(*self._account)

    def ask_manifest(self, method: str) -> Any:
        accepted = {"Accept": ", ".join(oras.defaults.default_manifest_accepted_media_types)}
        url = f"{self.prefix}://{self.artifact.manifest_url()}"
        return self.retrying(partial(self.do_request, url, method, accepted))

    def receive(self, digest: str, copy: BinaryIO) -> None:
        """Goes on after what `copy` has, if the registry can."""
        url = f"{self.prefix}://{self.artifact.get_blob_url(digest)}"
        rest = {"Range": f"bytes={copy.tell()}-"} if copy.tell() else {}
        with self.do_request(url, headers={**rest, "Accept-Encoding": "identity"}, stream=True) as blob:
            if blob.status_code != 206:
                copy.truncate(copy.seek(0))
            for chunk in blob.iter_content(1 << 16):
                copy.write(chunk)
                self._callback.absolute_update(copy.tell())

    def send(self, layer: dict[str, Any], content: BinaryIO) -> None:
        """In place of oras's own, which reads it all into memory. A failed upload cannot be used again."""
        if self.blob_exists(layer, self.artifact):
            return
        kind = {"Content-Type": "application/octet-stream"}
        started = self.do_request(f"{self.prefix}://{self.artifact.upload_blob_url()}", "POST", kind)
        if not (place := self._get_location(started, self.artifact)):
            raise PackError("the registry named no place for an upload")
        url = oras.utils.append_url_params(place, {"digest": layer["digest"]})
        self.do_request(url, "PUT", kind, data=content)

    def do_request(self, url: str, method: str = "GET", headers: Any = None, **options: Any) -> Any:
        """In place of oras's own, which keeps a token past its scope and retries a refusal for minutes."""

        def request() -> Any:
            if "data" in options:
                options["data"].seek(0)
            return self.session.request(method, url, headers=headers, **options)

        response = request()
        if response.status_code == 401 and not response.history:  # a redirect's target gets no password
            if response.headers.get("WWW-Authenticate", "").lower().startswith("bearer"):
                answer, _ = self.auth.authenticate_request(response, {}, refresh=True)
                self.session.headers.update(answer)
            elif all(self._account):
                self.session.auth = tuple(str(part).encode() for part in self._account)
            response = request()
        if not response.ok and method != "HEAD":
            raise refusal(response, _LOG_IN if response.status_code in (401, 403) else None)
        return response


class _CountedFile(io.FileIO):
    def __init__(self, path: Path, callback: Any) -> None:
        super().__init__(path)
        self._callback = callback

    def readinto(self, buffer: Any) -> int | None:
        self._callback.absolute_update(self.tell())
        return super().readinto(buffer)


def pull(reference: OciReference, file: str, known: str | None, callback: Any) -> tuple[bool, str]:
    """As `transfer.download`. The version is the manifest's digest."""
    client = _Client(reference, callback)
    response = client.ask_manifest("GET")
    digest = _expect(reference.digest, hashlib.sha256(response.content), "manifest")
    if digest == known:
        return False, digest
    layers = [each for each in response.json().get("layers", ()) if _is_pack(each)]
    if len(layers) != 1:
        raise PackError(f"it holds {len(layers)} packs, not one", hint="`torchext pack push` writes one")
    callback.set_size(layers[0]["size"])
    content = hashlib.sha256()
    with open(file, "w+b") as copy:
        client.retrying(partial(client.receive, layers[0]["digest"], copy))
        copy.seek(0)
        while chunk := copy.read(1 << 24):
            content.update(chunk)
            callback.call()
    _expect(layers[0]["digest"], content, "layer")
    return True, digest


def push(reference: OciReference, file: Path, callback: Any) -> tuple[str, str | None]:
    """As `transfer.upload`. The tag moves only once the whole pack is there."""
    client = _Client(reference, callback)
    config = {"mediaType": _CONFIG, "size": 2, "digest": f"sha256:{hashlib.sha256(b'{}').hexdigest()}"}
    layer = oras.oci.NewLayer(str(file), _LAYER)
    callback.set_size(layer["size"])
    client.retrying(partial(client.send, config, io.BytesIO(b"{}")))
    with io.BufferedReader(_CountedFile(file, callback), 1 << 20) as content:
        client.retrying(partial(client.send, layer, content))
    layer["annotations"] = {_TITLE: file.name}
    manifest = {**oras.oci.NewManifest(), "config": config, "layers": [layer]}
    earlier = client.ask_manifest("HEAD").headers.get("Docker-Content-Digest")
    sent = client.retrying(partial(client.upload_manifest, manifest, client.artifact)).request.body
    digest = f"sha256:{hashlib.sha256(sent).hexdigest()}"
    is_moved = earlier not in (None, digest)
    return digest, f"oci://{reference.registry}/{reference.repository}@{earlier}" if is_moved else None


def _is_pack(layer: dict[str, Any]) -> bool:
    """`oras push` gives a file no type of its own, but keeps its name."""
    return bool(
        layer["mediaType"] == _LAYER or layer.get("annotations", {}).get(_TITLE, "").endswith(".pack")
    )


def _expect(wanted: str | None, content: Any, what: str) -> str:
    found = f"sha256:{content.hexdigest()}"
    if wanted and found != wanted:
        raise PackError(f"the registry sent another {what}", evidence=[f"wanted {wanted}", f"found  {found}"])
    return found
