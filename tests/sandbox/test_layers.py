"""A command sees its own writes, and the user's files never do. Each test runs under each kind of lock."""

import json
import os
import random
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from torchext.errors import UnsupportedError
from torchext.sandbox import layers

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
        locked = layers.Layers(scratch, [], [], is_optional=False)
    except UnsupportedError as error:
        pytest.skip(str(error))
    before = state(home := plant(tmp_path / "home"))

    def run(*words, **options):
        directory = locked.root / secrets.token_hex(3)  # with a layer of its own
        environ = {**os.environ, **locked.variables(directory, None), "PYTHONPATH": ""}
        done = subprocess.run(
            locked.command(words), cwd=home, env=environ, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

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
        layers.Layers(tmp_path / "a", [], [], is_optional=False)
    unlocked = layers.Layers(tmp_path / "b", [], [], is_optional=True)
    environ = {**os.environ, **unlocked.variables(unlocked.root / "run", None)}
    subprocess.run(unlocked.command(["touch", tmp_path / "made"]), env=environ, check=True)
    assert not (tmp_path / "made").exists()


@pytest.fixture
def staged(tmp_path):
    """A directory of the user's that a test fills. It lies in their TMPDIR."""
    (directory := tmp_path / "staged").mkdir()
    return directory


def test_workers_that_open_one_file_for_writing_all_see_it_whole(run, staged):
    (staged / "data").write_bytes(data := random.Random(0).randbytes(1 << 20) * 32)
    code = f"""
import os
for worker in range(8):
    if not os.fork():
        file = open("{staged}/data", "r+b")
        os.write(1, b"%d %d " % (os.fstat(file.fileno()).st_size, len(os.listdir("{staged}"))))
        os.pwrite(file.fileno(), b"x", worker)
        os._exit(0)
[os.wait() for _ in range(8)]
print(open("{staged}/data", "rb").read(8).decode())
"""
    assert run(sys.executable, "-Sc", code) == f"{len(data)} 1 " * 8 + "xxxxxxxx\n"
    assert (staged / "data").read_bytes() == data


def test_a_copy_keeps_its_holes_and_its_time(run, staged):
    with open(staged / "data", "wb") as file:
        os.pwrite(file.fileno(), b"middle", 1 << 32)
        file.truncate(5 << 30)
    os.utime(staged / "data", (7, 7))
    code = f"import os; f = os.open('{staged}/data', os.O_RDWR); s = os.fstat(f)"
    code += "; print(os.pread(f, 6, 1 << 32), s.st_size >> 30, s.st_blocks < 100, s.st_mtime)"
    assert run(sys.executable, "-Sc", code) == "b'middle' 5 True 7.0\n"


def test_what_was_staged_under_tmpdir_is_found_and_a_program_without_the_layer_writes_there(run, staged):
    (staged / "data").write_text("staged")
    script = """
        set -e; cat "$TMPDIR/staged/data"; env -i /bin/sh -c 'echo " bare" > "$0/made"' "$TMPDIR"
        cat "$TMPDIR/made" "$0/made"; rm -r "$TMPDIR"/*; echo again > "$TMPDIR/x"; ls "$TMPDIR"
    """
    assert run("sh", "-c", script, staged.parent) == "staged bare\n bare\nx\n"
    assert (staged / "data").read_text() == "staged"


def test_programs_that_the_command_makes_can_be_run_in_every_way(run, staged):
    (staged / "theirs").write_text("#!/bin/sh\necho theirs")
    script = f"""
        set -e; chmod +x "$0/theirs"; "$0/theirs"
        mkdir bin; export PATH=$PWD/bin:$PATH; install /bin/echo bin/say; env say installed
        printf '#!%s/bin/say  to\\n' "$PWD" > bin/script; chmod +x bin/script; bin/script me
        {sys.executable} -Sc 'import os; os.posix_spawnp("say", ["say", "spawned"], os.environ); os.wait()'
        printf '#!/bin/sh\\ncat "$(dirname "$0")/a"' > d/go; chmod +x d/go; d/go
    """
    lines = run("sh", "-c", script, staged).splitlines()
    assert lines == ["theirs", "installed", "to bin/script me", "spawned", "the user's d/a"]
    assert not os.access(staged / "theirs", os.X_OK)


def test_a_script_that_preloads_a_library_of_its_own_keeps_the_layer(run):
    assert run("sh", "-c", "LD_PRELOAD=libm.so.6 sh -c 'echo new > a; cat a'") == "new\n"


def test_a_pipe_of_the_users_is_not_drained(run, staged):
    os.mkfifo(staged / "queue")
    with open(staged / "queue", "r+b", 0) as queue:
        queue.write(b"item\n")
        assert run("sh", "-c", 'head -1 "$0" || echo refused', staged / "queue") == "refused\n"
        assert queue.read(5) == b"item\n"


def test_a_setting_under_proc_stays_as_it_is(run):
    with subprocess.Popen(["sleep", "600"]) as other:
        before = (setting := Path(f"/proc/{other.pid}/oom_score_adj")).read_text()
        script = 'echo 999 > "$0" && echo done; env -i /bin/sh -c \'echo 999 > "$0"\' "$0" || echo refused'
        said, after = run("sh", "-c", script, setting), setting.read_text()
        other.kill()
    assert (said, after) == ("done\nrefused\n", before)


def test_tensors_can_be_saved_over_the_file_that_they_are_mapped_from(run):
    code = """
import mmap, os
from torchext.patching import Patches
from torchext.sandbox.layers import patch_safetensors
patch_safetensors(Patches())
import numpy
from safetensors.numpy import load_file, save_file
save_file({"w": numpy.arange(9999)}, "a")
with open("a") as file:
    mapped = numpy.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), "int64")[-9999:]
save_file({"w": mapped}, "a")
print(mapped[-1], load_file("a")["w"][-1], *sorted(os.listdir()))
"""
    assert run(sys.executable, "-c", code) == "9998 9998 a b d e l\n"
