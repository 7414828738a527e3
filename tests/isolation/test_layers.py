"""A command sees its own writes, and the user's files never do. Each test runs under each kind of lock."""

import http.server
import json
import os
import random
import shutil
import subprocess
import sys
import threading

import pytest

from support import tools
from torchext.errors import UnsupportedError
from torchext.isolation import layers, uploads

STEPS = """
import json, os, pathlib, shutil, sys
def append(a, _): open(a, "a").write("+")
def change(a, _): open(a, "r+").write("X")
calls = {
    "write": lambda a, b: pathlib.Path(a).write_text(b), "append": append, "change": change,
    "read": lambda a, _: open(a).read(), "list": lambda a, _: sorted(os.listdir(a)),
    "mkdir": lambda a, _: os.mkdir(a), "rmdir": lambda a, _: os.rmdir(a),
    "remove": lambda a, _: os.remove(a),
    "rmtree": lambda a, _: shutil.rmtree(a), "rename": os.rename, "symlink": os.symlink,
    "copy": lambda a, b: os.path.isfile(a) and shutil.copy2(a, b),
    "touch": lambda a, _: pathlib.Path(a).touch(),
    "truncate": lambda a, _: os.truncate(a, 1),
    "size": lambda a, _: os.path.isfile(a) and os.path.getsize(a),
}
seen = []
for name, *paths in json.load(sys.stdin):
    try:
        seen.append(calls[name](*paths))
    except OSError:
        seen.append("error")
print(json.dumps(seen))
"""
BARE = """
import ctypes, os
libc, here = ctypes.CDLL("libc.so.6"), -100
for call in (("open", b"a", os.O_WRONLY | os.O_TRUNC), ("truncate", b"a", 0), ("unlink", b"a"),
             ("mkdir", b"new", 0o777), ("rename", b"a", b"z"),
             ("chmod", b"a", 0), ("utime", b"a", None), ("chown", b"a", 1, 1)):
    print(getattr(libc, call[0])(*call[1:]))
"""


def plant(root):
    for name in ("a", "b", "d/a", "d/d/b", "e/b"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"the user's {name}")
    (root / "l").symlink_to("d")
    return root


def state(root):
    return {
        path: (
            path.is_file() and path.read_bytes(),
            *(getattr(path.lstat(), f"st_{x}_ns") for x in ("mtime", "ctime")),
        )
        for path in [root, *root.rglob("*")]
    }


@pytest.fixture(params=layers.LOCKS)
def run(request, tmp_path, monkeypatch):
    """Runs a command in a directory of the user's, and afterwards finds that as it was."""
    monkeypatch.setattr(layers, "LOCKS", [request.param])
    (scratch := tmp_path / "scratch").mkdir()
    try:
        isolation = layers.Isolation(scratch, [], [], is_optional=False)
    except UnsupportedError as error:
        pytest.skip(str(error))
    before = state(home := plant(tmp_path / "home"))

    def run(*words, **options):
        environ = {**os.environ, **isolation.variables(run.layer), "PYTHONPATH": ""}
        done = subprocess.run(
            isolation.command(words), cwd=home, env=environ, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run.layer = isolation.root / "layer"
    yield run
    assert state(home) == before


def test_random_changes_look_as_they_would_on_a_copy(run, tmp_path):
    names = ["a", "b", "d", "e", "l", "n"]
    paths = [*names * 5, *(f"{first}/{second}" for first in "deln" for second in names), "d/d/b", "l/../a"]
    kinds = "write append change read list mkdir rmdir remove rmtree rename rename"
    kinds += " symlink copy touch truncate size"
    for seed in range(12):
        draw = random.Random(seed)
        steps = [[draw.choice(kinds.split()), *draw.choices(paths, k=2)] for _ in range(60)]
        steps = [[name, "d" if name == "symlink" else first, second] for name, first, second in steps]
        steps += [[kind, path, ""] for kind in ("list", "read") for path in [".", *paths]]
        command, text = [sys.executable, "-Sc", STEPS], json.dumps(steps)
        expected = subprocess.check_output(command, cwd=plant(tmp_path / str(seed)), input=text, text=True)
        seen = run(*command, input=text)
        assert list(zip(steps, json.loads(seen), strict=True)) == list(
            zip(steps, json.loads(expected), strict=True)
        )
        shutil.rmtree(run.layer)


def test_a_shell_script_works_in_the_directories_that_it_makes(run):
    script = """
        set -e; mkdir -p out/logs; cd out/logs; echo one > x; echo two | tee -a x >/dev/null; cd ../..
        mv d out/; rm -r e a; sed -i s/user/job/ b; cp -a out copy; ln -sfn copy l
        printf '#!/bin/sh\\npwd -P' > l/go; chmod +x l/go; (cd l; ./go)
        cat l/logs/x b; echo; ls . l/d; find . -name b | sort
    """
    where, *lines = run("bash", "-c", script).split()
    assert where.endswith("/home/copy")
    assert " ".join(lines) == "one two the job's b .: b copy l out l/d: a d ./b ./copy/d/d/b ./out/d/d/b"


def test_a_program_that_passes_by_the_redirection_is_refused(run):
    assert run(sys.executable, "-Sc", BARE).split()[:5] == ["-1"] * 5
    assert (
        run("env", "-i", "/bin/sh", "-c", "echo x > a; rm b; chmod 0 d/a; touch e; cat a") == "the user's a"
    )


def test_zeros_take_no_room(run):
    code = "import os; f = open('a', 'wb', 0); [*map(f.write, [b'x', bytes(1 << 26), b'y'])]"
    check = "; print(open('a', 'rb').read() == b'x' + bytes(1 << 26) + b'y', os.stat('a').st_blocks < 100)"
    assert run(sys.executable, "-Sc", code + check) == "True True\n"


def test_without_a_lock_it_takes_the_users_consent(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "LOCKS", [])
    for name in "ab":
        (tmp_path / name).mkdir()
    with pytest.raises(UnsupportedError, match="--allow-writes"):
        layers.Isolation(tmp_path / "a", [], [], is_optional=False)
    isolation = layers.Isolation(tmp_path / "b", [], [], is_optional=True)
    environ = {**os.environ, **isolation.variables(isolation.root / "layer")}
    subprocess.run(isolation.command(["touch", tmp_path / "made"]), env=environ, check=True)
    assert not (tmp_path / "made").exists()


def test_a_launcher_of_other_machines_says_what_to_do_instead(tmp_path):
    uploads.refuse_launchers(tmp_path / "bin")
    done = subprocess.run([tmp_path / "bin/srun"], capture_output=True, text=True)
    assert (done.returncode, "--nnodes and --nproc-per-node" in done.stderr) == (1, True)


def test_nothing_is_sent_to_the_hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(400)

    program = """
import sys
from torchext.isolation import uploads
from torchext.patching import Patches
if sys.argv[1:]:
    uploads.turn_off(Patches())
from huggingface_hub import HfApi, create_repo, upload_folder
print(create_repo("me/model", exist_ok=True).repo_id, upload_folder(repo_id="me/model", folder_path=".").oid)
HfApi().upload_file(repo_id="me/model", path_or_fileobj=b"0", path_in_repo="x", run_as_future=True).result()
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": "dummy",
            "HF_HOME": str(tmp_path),
        }
        done = tools.python("-c", program, "off", env=env, cwd=tmp_path)
        assert (done.returncode, done.stdout, requests) == (0, "me/model 0\n", []), done.stderr
        tools.python("-c", program, env=env, cwd=tmp_path)
        assert requests == ["/api/repos/create"]
        server.shutdown()
