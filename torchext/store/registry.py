"""Packs in OCI registries: an artifact whose one layer is the pack. Only a transfer's child imports this."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import docker.auth
import oras.container
import oras.defaults
import oras.oci
import oras.provider
from requests.adapters import HTTPAdapter, Retry

from torchext.errors import PackError
from torchext.store.address import OciReference

_CONFIG = "application/vnd.torchext.pack.config.v1+json"
_LAYER = "application/vnd.torchext.pack.v1+zip"
_TITLE = oras.defaults.annotation_title
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_LOG_IN = "`docker login` gives credentials; DOCKER_CONFIG names the folder of their config.json"
# A fleet that starts at once is throttled. These pauses add up to less than a node's patience.
_RETRIES = Retry(
    4, connect=0, other=0, status_forcelist=(429, 502, 503, 504), backoff_factor=1, raise_on_status=False
)


class _Client(oras.provider.Registry):  # type: ignore[misc]
    def __init__(self, reference: OciReference) -> None:
        host = "registry-1.docker.io" if reference.registry == "docker.io" else reference.registry
        is_plain = host in _LOOPBACK or host.rpartition(":")[0] in _LOOPBACK
        super().__init__(insecure=is_plain)
        self.session.mount(f"{self.prefix}://", HTTPAdapter(max_retries=_RETRIES))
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
        return self.do_request(f"{self.prefix}://{self.artifact.manifest_url()}", method, accepted)

    def do_request(self, url: str, method: str = "GET", headers: Any = None, **options: Any) -> Any:
        """In place of oras's own, which keeps a token past its scope and retries a refusal for minutes."""
        response = self.session.request(method, url, headers=headers, **options)
        if response.status_code == 401 and not response.history:  # a redirect's target gets no password
            if response.headers.get("WWW-Authenticate", "").lower().startswith("bearer"):
                answer, _ = self.auth.authenticate_request(response, {}, refresh=True)
                self.session.headers.update(answer)
            elif all(self._account):
                self.session.auth = tuple(str(part).encode() for part in self._account)
            response = self.session.request(method, url, headers=headers, **options)
        if not response.ok and method != "HEAD":
            raise PackError(
                f"the registry answered {response.status_code} {response.reason}",
                evidence=[" ".join(response.text[:300].split())],
                hint=_LOG_IN if response.status_code in (401, 403) else None,
            )
        return response


def pull(reference: OciReference, file: str, known: str | None, callback: Any) -> tuple[bool, str]:
    """As `transfer.download`. The version is the manifest's digest."""
    client = _Client(reference)
    response = client.ask_manifest("GET")
    digest = _expect(reference.digest, hashlib.sha256(response.content), "manifest")
    if digest == known:
        return False, digest
    layers = [each for each in response.json().get("layers", ()) if _is_pack(each)]
    if len(layers) != 1:
        raise PackError(f"it holds {len(layers)} packs, not one", hint="`torchext pack push` writes one")
    callback.set_size(layers[0]["size"])
    content = hashlib.sha256()
    with client.get_blob(client.artifact, layers[0]["digest"], stream=True) as blob, open(file, "wb") as copy:
        for chunk in blob.iter_content(1 << 16):
            content.update(chunk)
            copy.write(chunk)
            callback.relative_update(len(chunk))
    _expect(layers[0]["digest"], content, "layer")
    return True, digest


def push(reference: OciReference, file: Path) -> tuple[str, str | None]:
    """As `transfer.upload`. The tag moves only once the whole pack is there."""
    client = _Client(reference)
    with tempfile.NamedTemporaryFile(buffering=0) as empty:
        empty.write(b"{}")
        config, layer = oras.oci.NewLayer(empty.name, _CONFIG), oras.oci.NewLayer(str(file), _LAYER)
        client.upload_blob(empty.name, client.artifact, config)
        client.upload_blob(str(file), client.artifact, layer)
    layer["annotations"] = {_TITLE: file.name}
    manifest = {**oras.oci.NewManifest(), "config": config, "layers": [layer]}
    earlier = client.ask_manifest("HEAD").headers.get("Docker-Content-Digest")
    sent = client.upload_manifest(manifest, client.artifact).request.body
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
