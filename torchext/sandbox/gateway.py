"""A keeper's HTTP server on the loopback: how the command is led to it. `proxy` and `hub` do its work."""

import os
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies

from torchext.errors import BuildError
from torchext.processes import run_tool
from torchext.sandbox.access import Access, Rule, ip_of

CERTIFICATE, KEY, TRUSTED = "hub.pem", "hub.key", "trusted.pem"
_HUB = ("huggingface.co", "*.huggingface.co", "hf.co", "*.hf.co", "*.xethub.hf.co")
_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def hub_hosts() -> list[Rule]:
    """Those that a program may name in an https URL of its own."""
    rules = [Rule(host, 443) for host in _HUB]
    with suppress(ValueError):
        if (url := urlsplit(hub_endpoint())).scheme == "https" and url.hostname:
            rules.append(Rule(url.hostname, url.port or 443))
    return list(dict.fromkeys(rules))


def make_certificate(root: Path) -> None:
    """For the Hub's names, since what a request does shows only in clear. Only the command trusts it."""
    import certifi

    bundles = [*filter(None, map(os.environ.get, _BUNDLES))]
    trusted = b""
    for bundle in dict.fromkeys([*bundles, ssl.get_default_verify_paths().openssl_cafile, certifi.where()]):
        with suppress(OSError):
            trusted += Path(bundle).read_bytes() + b"\n"
    names = ",".join(f"{'IP' if ip_of(rule.host) else 'DNS'}:{rule.host}" for rule in hub_hosts())
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=torchext"
    with suppress(BuildError):  # those URLs are then refused by name, as any other
        more = ["-addext", f"subjectAltName={names}", "-keyout", str(root / KEY)]
        (root / CERTIFICATE).write_bytes(certificate := run_tool([*request.split(), *more], b"", "openssl"))
        trusted += certificate
    (root / TRUSTED).write_bytes(trusted)


def variables(listener: socket.socket, access: Access, root: Path) -> dict[str, str]:
    """A proxy learns names, even from static programs. The user's own would hide them."""
    ours, theirs = f"http://127.0.0.1:{listener.getsockname()[1]}", getproxies()
    if access.is_open or ((url := proxy_for("https")) and access.allows(url.hostname or "", url.port)):
        return {"HF_ENDPOINT": ours, **_both({"no_proxy": f"{theirs.get('no', 'localhost')},127.0.0.1"})}
    schemes = ["https", *(["http"] if proxy_for("http") else []), *(["all"] if "all" in theirs else [])]
    proxies = {f"{scheme}_proxy": ours for scheme in schemes} | {"no_proxy": "localhost,127.0.0.1,::1"}
    return {"HF_ENDPOINT": ours, **_both(proxies), **dict.fromkeys(_BUNDLES, str(root / TRUSTED))}


def proxy_for(scheme: str) -> SplitResult | None:
    """The user's."""
    url = getproxies().get(scheme) or getproxies().get("all")
    return urlsplit(url if "://" in url else f"http://{url}") if url else None


def _both(lower: dict[str, str]) -> dict[str, str]:
    return lower | {name.upper(): value for name, value in lower.items()}
