"""Small real wheels, environments to install them in, and a loopback server to fetch them from."""

import http.server
import subprocess
import sys
import sysconfig
import threading
import zipfile
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

PIP = PathFinder.find_spec("pip")  # any other search for it breaks setuptools, and so Inductor's C++
ABI = f"cp{sys.version_info.major}{sys.version_info.minor}"
PLATFORM = sysconfig.get_platform().replace("-", "_")


def write_wheel(path, modules, requires=()):
    """As in the real releases, the version inside has no local part."""
    name, version, *tag = path.stem.split("-")
    version = version.partition("+")[0]
    info = f"{name}-{version}.dist-info"
    files = {
        **modules,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {requirement}\n" for requirement in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {'-'.join(tag)}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path


def make_environment(directory, torch="2.10.0+cu128", cuda="12.8", hip=None, pip=False):
    """A new environment with a stand-in for torch. Returns its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    site = next(directory.glob("lib/python*/site-packages"))
    if pip:
        (site / "pip").symlink_to(Path(PIP.origin).parent)
    if torch:
        (site / "torch.py").write_text(
            f"__version__ = {torch!r}\nclass version: cuda, hip = {cuda!r}, {hip!r}\n"
            "def compiled_with_cxx11_abi(): return True\nprint('torch prints things')\n"
        )
        (info := site / f"torch-{torch}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {torch}\n")
    return site


@contextmanager
def serve(routes):
    """Yields the server's URL and its list of (path, authorization).

    A route is bytes, a status, a redirect's target, or a function of the handler. Other paths are 404.
    """
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            route = routes.get(self.path, 404)
            if callable(route):
                return route(self)
            body = route if isinstance(route, bytes) else b""
            self.send_response(route if isinstance(route, int) else 302 if isinstance(route, str) else 200)
            if isinstance(route, str):
                self.send_header("Location", route)
            self.send_header(
                "Content-Type", "text/html" if self.path.endswith("/") else "application/octet-stream"
            )
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
