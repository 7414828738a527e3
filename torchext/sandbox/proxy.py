"""The gateway as an HTTP proxy. It opens what the user allows, through the user's own proxy if any."""

import base64
import http.client
import os
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass

from torchext.sandbox import gateway, hub
from torchext.sandbox.access import endpoint, ip_of
from torchext.sandbox.network import Network

_SECONDS_TO_CONNECT = 60


class Proxy(BaseHTTPRequestHandler):
    """Serves one connection. A request for a plain path is for the Hub."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, connection: socket.socket, network: Network, root: Path, origin: str = "") -> None:
        self._network, self._root, self._origin = network, root, origin
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def log_message(self, *_: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._handle

    def _handle(self) -> None:
        if self.path.startswith("/"):
            return hub.relay(self, self._origin, self._root, self._network.tell)
        is_tunnel, self.close_connection = self.command == "CONNECT", True
        try:
            url = urlsplit(f"https://{self.path}" if is_tunnel else self.path)
            host, port = url.hostname or "", url.port or 80
        except ValueError:
            return self.send_error(400)
        ip = ip_of("127.0.0.1" if host in ("localhost", os.uname().nodename.lower()) else host)
        is_own = ip is not None and self._network.is_own("tcp", ip, port)
        is_open = is_own or any(self._network.access.allows(str(each), port) for each in (host, ip or host))
        is_hub = is_tunnel and any(rule.covers(host) and rule.port == port for rule in gateway.hub_hosts())
        if is_hub and not is_open and (self._root / gateway.CERTIFICATE).exists():
            return self._stand_in(f"https://{endpoint(host, port).removesuffix(':443')}")
        if not self._network.settle(is_open, endpoint(host, port), ""):
            return self.send_error(403, f"Connection refused by torchext: {endpoint(host, port)!a}")
        proxy = None if is_own or proxy_bypass(url.netloc) else gateway.proxy_for(url.scheme)
        return self._pass_on(url, (host, port), proxy)

    def _pass_on(self, url: SplitResult, address: tuple[str, int], proxy: SplitResult | None) -> None:
        try:
            upstream = _connect(proxy) if proxy else socket.create_connection(address, _SECONDS_TO_CONNECT)
        except (OSError, ValueError) as error:
            self.send_error(502, ascii(str(error)))
            return
        with upstream:
            upstream.settimeout(None)
            if self.command == "CONNECT" and not proxy:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(self._head(url, proxy))
            threading.Thread(target=_copy, args=(self.rfile.read1, upstream), daemon=True).start()
            _copy(upstream.recv, self.connection)

    def _stand_in(self, origin: str) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._root / gateway.CERTIFICATE, self._root / gateway.KEY)
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with context.wrap_socket(self.connection.dup(), server_side=True) as inner:
            Proxy(inner, self._network, self._root, origin)

    def _head(self, url: SplitResult, proxy: SplitResult | None) -> bytes:
        """The request as the next hop gets it. A connection that was kept could go on to another host."""
        headers = [
            each for each in self.headers.items() if not each[0].lower().startswith(("proxy-", "connection"))
        ]
        headers += [] if self.command == "CONNECT" else [("Connection", "close")]
        if proxy and proxy.username:
            secret = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
            headers.append(("Proxy-Authorization", f"Basic {secret}"))
        target = self.path if proxy else url._replace(scheme="", netloc="").geturl() or "/"
        lines = [f"{self.command} {target} {self.request_version}", *map(": ".join, headers), "", ""]
        return "\r\n".join(lines).encode("latin-1")


def _connect(proxy: SplitResult) -> socket.socket:
    kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
    if proxy.scheme not in kinds:
        raise ValueError(
            f"a {proxy.scheme} proxy needs --allow-host {endpoint(proxy.hostname or '', proxy.port)}"
        )
    (
        connection := kinds[proxy.scheme](proxy.hostname or "", proxy.port, timeout=_SECONDS_TO_CONNECT)
    ).connect()
    return connection.sock  # type: ignore[no-any-return]


def _copy(read: Any, to: socket.socket) -> None:
    with suppress(OSError, ValueError):
        while data := read(1 << 16):
            to.sendall(data)
    with suppress(OSError):
        socket.socket.shutdown(to, socket.SHUT_WR)
