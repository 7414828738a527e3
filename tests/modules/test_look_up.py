"""A module's whole life, with real compilers and no torch."""

import base64
import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from support import tools
from support.fake_hip import FakeNode
from support.node.compilers import with_hipcc
from torchext import stats
from torchext.errors import BuildError, StrictMiss
from torchext.lookup.module import ModuleServer
from torchext.modules import digests
from torchext.modules.request import Request
from torchext.store import Cache, Store, module, pruning, write_pack
from torchext.store.entry import ANY
from torchext.targets import Software

SOURCE = '#include <stdint.h>\n#include "factor.h"\nint32_t factor(void) { return FACTOR; }\n'


class Project:
    """Its header lies in the second of two folders that are searched."""

    def __init__(self, root, cache):
        self.root, self.cache, self.builds = root, Cache(cache), 0
        for name in ("src", "first", "second"):
            (root / name).mkdir(parents=True)
        (root / "src/factor.c").write_text(SOURCE)
        (root / "second/factor.h").write_text("#define FACTOR 2\n")

    def request(self, *more):
        flags = [f"-I{self.root}/first", f"-I{self.root}/second", *more]
        return Request("a test", "factor", ANY, [f"{self.root}/src/factor.c"], {"cflags": flags})

    def build(self, request, compiler="cc"):
        def build(scratch):
            self.builds += 1
            command = [compiler, "-shared", "-fPIC", *request.flags["cflags"], *request.sources]
            subprocess.run([*command, "-o", scratch / "out.so"], check=True, capture_output=True)
            return scratch / "out.so"

        return build

    def load(self, *flags, strict=False, request=None, build=None, **more):
        server, request = ModuleServer(Store(self.cache), strict, False), request or self.request(*flags)
        vars(server).update(more)
        return server.look_up(request, build or self.build(request), self.root.with_name("out"), "factor.so")

    def miss(self, *flags, **more):
        with pytest.raises(StrictMiss) as raised:
            self.load(*flags, strict=True, **more)
        return raised.value.evidence[0]

    def pack(self, path):
        names = [(kind, key) for kind in self.cache.kinds() for key in self.cache.keys(kind)]
        entries = [(*name, self.cache.get(*name)) for name in names]
        write_pack(path, entries, software=Software(), profiles=["mi250", "mi300x"])
        return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("torchext.job.journal.note_miss", lambda key: None)  # each look-up is another job's
    return Project(tmp_path / "project", tmp_path / "cache")


def factor_of(library):
    return ctypes.CDLL(str(library)).factor()


def test_it_serves_the_same_files_in_another_place_and_stores_no_path_of_theirs(project, tmp_path):
    hits = stats().module_hits
    assert factor_of(project.load()) == 2
    elsewhere = Project(tmp_path / "other/place", project.cache.path)
    shutil.rmtree(project.root)
    assert factor_of(elsewhere.load(strict=True)) == 2
    assert (elsewhere.builds, stats().module_hits) == (0, hits + 1)
    [key] = project.cache.keys("modules/any")
    head = project.cache.get("modules/any", key).decode()
    assert "stdint.h" in head
    assert str(tmp_path) not in head


@pytest.mark.parametrize("compiler", ["cc", pytest.param("clang-22", marks=pytest.mark.clang)])
@pytest.mark.parametrize(
    ("file", "text", "why"),
    [
        ("second/factor.h", "#define FACTOR 3\n", "factor.h differs"),
        ("first/factor.h", "#define FACTOR 3\n", "factor.h is new"),
        ("src/factor.h", "#define FACTOR 3\n", "factor.h is new"),
        ("src/factor.c", SOURCE.replace("FACTOR;", "FACTOR + 1;"), "factor.c differs"),
    ],
)
def test_a_change_to_a_file_misses_by_its_name_and_both_versions_are_kept(project, compiler, file, text, why):
    path, build = project.root / file, lambda: project.build(project.request(), compiler)
    project.load(build=build())
    before = path.read_text() if path.exists() else None
    path.write_text(text)
    assert project.miss() == f"other source: {why}"
    assert factor_of(project.load(build=build())) == 3
    path.write_text(before) if before else path.unlink()
    assert factor_of(project.load(strict=True)) == 2


def test_a_header_in_shared_memory_counts_as_any_other(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (header := Path(folder, "factor.h")).write_text("#define FACTOR 5\n")
        assert factor_of(project.load(f"-iquote{folder}")) == 5
        header.write_text("#define FACTOR 6\n")
        assert project.miss(f"-iquote{folder}") == "other source: factor.h differs"


@pytest.mark.clang
def test_an_object_that_is_left_beside_its_source_is_no_input(project):
    request, beside = project.request(), project.root / "src/factor.o"

    def build(scratch):
        subprocess.run(
            ["clang-22", "-c", *request.flags["cflags"], *request.sources, "-o", beside], check=True
        )
        return project.build(replace(request, sources=[beside]))(scratch)

    project.load(build=build)
    beside.unlink()
    assert factor_of(project.load(strict=True)) == 2


def test_a_flag_or_a_variable_of_hipccs_misses_by_its_name(project, monkeypatch):
    project.load("-O2", "-DBLOCK=64")
    assert project.miss("-O2", "-DBLOCK=128") == (
        "other option: cflags: -DBLOCK=128 only here, -DBLOCK=64 only there"
    )
    monkeypatch.setenv("HIPCC_COMPILE_FLAGS_APPEND", "-ffast-math")
    assert (
        project.miss("-O2", "-DBLOCK=64") == "other option: HIPCC_COMPILE_FLAGS_APPEND: -ffast-math only here"
    )


def test_a_secret_in_a_flag_changes_the_key_and_is_neither_stored_nor_shown(project, tmp_path):
    project.load("-DAPI_TOKEN=hunter2hunter2")
    assert project.miss("-DAPI_TOKEN=swordfish1234") == "other option: a flag that is not shown differs"
    assert not any(b"hunter2" in path.read_bytes() for path in project.cache.path.rglob("*.bin"))


def test_what_a_generator_reads_lists_and_takes_from_the_environment_counts(project, monkeypatch):
    (tables := project.root / "src/tables").mkdir()
    (tables / "a.csv").write_text("4")
    (script := project.root / "src/generate.py").write_text(
        "import glob, os, sys\n"
        "total = sum(int(open(name).read()) for name in glob.glob(sys.path[0] + '/tables/*.csv'))\n"
        "print('#define FACTOR', total * int(os.getenv('LOGIT_THREADS', 1)))\n"
    )

    def build(scratch):
        subprocess.run(f"{sys.executable} {script} > {scratch}/factor.h", shell=True, check=True)
        return project.build(project.request(f"-iquote{scratch}"))(scratch)

    assert factor_of(project.load(build=build)) == 4
    (tables / "b.csv").write_text("1")
    assert project.miss() == "other source: tables/*.csv differs"
    (tables / "b.csv").unlink()
    monkeypatch.setenv("LOGIT_THREADS", "2")
    assert project.miss() == "other source: $LOGIT_THREADS is new"


def test_a_node_may_lack_a_header_of_the_systems_but_not_have_another(project, tmp_path):
    (tmp_path / "torchext-tools/bin").mkdir(parents=True)
    (header := tmp_path / "torchext-tools/bin/../system.h").write_text("/* one */")
    (project.root / "second/factor.h").write_text(f'#include "{header}"\n#define FACTOR 2\n')
    project.load()
    header.write_text("/* two */")
    assert project.miss().endswith("system.h differs")
    header.unlink()
    project.load(strict=True)
    (project.root / "second/factor.h").unlink()
    assert project.miss() == "other source: factor.h is gone"


def test_an_installed_file_is_not_read_unless_it_has_been_touched_since(tmp_path, monkeypatch):
    site, text = tmp_path / "site-packages", b"#define FACTOR 2\n"
    (header := site / "kernels/factor.h").parent.mkdir(parents=True)
    header.write_bytes(text)
    os.utime(header, (1, 1))
    recorded = base64.urlsafe_b64encode(hashlib.sha256(text).digest()).decode().rstrip("=")
    (record := site / "my_kernels-1.dist-info/RECORD").parent.mkdir()
    record.write_text(f"other,,\nkernels/factor.h,sha256={recorded},{len(text)}\n")
    with monkeypatch.context() as patched:
        patched.setattr(digests, "file_digest", None)
        assert hashlib.sha256(text).hexdigest().startswith(digests.digest_of(str(header)))
    header.write_bytes(edited := text.replace(b"2", b"3"))
    assert hashlib.sha256(edited).hexdigest().startswith(digests.digest_of(str(header)))


def test_a_build_that_was_not_seen_or_whose_header_changed_meanwhile_is_used_but_not_stored(
    project, tmp_path
):
    built = project.build(project.request())(tmp_path)

    def edited_meanwhile(scratch):
        library = project.build(project.request())(scratch)
        subprocess.run(["touch", project.root / "second/factor.h"], env={}, check=True)
        return library

    def with_a_memory(scratch):
        subprocess.run(f"cat {project.root}/src/seen; echo more >> {project.root}/src/seen", shell=True)
        return project.build(project.request())(scratch)

    notes = []
    (project.root / "src/seen").touch()
    for build in (lambda scratch: built, edited_meanwhile, with_a_memory):
        assert factor_of(project.load(build=build, note=notes.append)) == 2
    for note, why in zip(notes, ["not seen", "factor.h changed", "seen changed"], strict=True):
        assert why in note
    assert project.cache.kinds() == []


def test_a_failed_compile_shows_its_first_error_and_leaves_nothing(project):
    (project.root / "second/factor.h").write_text("#error the first\n#error the second\n")
    with pytest.raises(
        BuildError, match=r"factor does not compile\n.*factor.h:1:2: error: #error the first$"
    ):
        project.load(is_rehearsal=True)
    with pytest.raises(subprocess.CalledProcessError):  # a node's program gets what it would without torchext
        project.load()
    assert (project.cache.kinds(), [*project.root.with_name("out").iterdir()]) == ([], [])


def test_the_ranks_of_a_node_build_it_once(project):
    program = f"""
import sys
from pathlib import Path
sys.path.insert(0, {str(Path(__file__).parent)!r})
from test_look_up import Cache, Project
project = Project.__new__(Project)
project.root, project.builds = Path({str(project.root)!r}), 0
project.cache = Cache({str(project.cache.path)!r})
project.load()
print(project.builds)
"""
    with ThreadPoolExecutor() as pool:
        assert sorted(done.stdout for done in pool.map(tools.python, ["-c"] * 3, [program] * 3)) == [
            "0\n",
            "0\n",
            "1\n",
        ]


def test_a_large_one_is_stored_in_pieces_and_built_again_if_one_is_pruned(project, monkeypatch):
    monkeypatch.setattr(module, "_PIECE", 4096)
    whole = project.load().read_bytes()
    assert project.load(strict=True).read_bytes() == whole
    first, *others = sorted(project.cache.path.glob("*/binaries/any/*/*"))
    first.unlink()
    assert (bool(others), project.miss()) == (True, "damaged: a piece of it is lost")
    project.load()
    project.load(strict=True).write_bytes(b"cut short")
    assert factor_of(project.load(strict=True)) == 2
    pruning.prune(project.cache.main, 0, spare=0)
    assert project.cache.kinds() == []


def test_device_code_serves_its_own_gpu_alone_in_a_cache_and_in_a_pack(project, tmp_path):
    hipcc = with_hipcc(FakeNode(tmp_path, [])).environ["ROCM_PATH"] / "bin/hipcc"
    (source := project.root / "src/idle.hip").write_text(
        '#include "factor.h"\n__attribute__((global)) void idle(int* x) { *x = FACTOR; }\n'
    )
    flags = ["-nogpuinc", "--offload-arch=gfx942", "--offload-compress", "--cuda-device-only", "-c"]
    request = replace(project.request(*flags), sources=[str(source)], target="gfx942")
    for_another = replace(request, target="gfx90a")
    with pytest.raises(BuildError, match="its device code is for gfx942, not gfx90a"):
        project.load(request=for_another, build=project.build(request, hipcc))
    project.load(request=request, build=project.build(request, hipcc))
    assert project.miss(request=for_another) == "other GPU: it is built for gfx942, not gfx90a"

    project.load()
    pack, thin = project.pack(tmp_path / "all.pack"), tmp_path / "thin.pack"
    assert "modules     factor of a test" in tools.torchext("inspect", pack).stdout
    assert "mi250 has none of the modules that gfx942 has" in tools.document("verify", pack)["notes"]
    tools.document("pack", "thin", pack, "--arch=mi250", "-o", thin)
    assert [each["target"] for each in tools.document("inspect", thin)["modules"]] == [ANY]

    [key] = project.cache.keys("modules/gfx942")
    head = json.loads(project.cache.get("modules/gfx942", key)) | {"target": "gfx90a"}
    project.cache.put("modules/gfx90a", for_another.prefix + key[40:], json.dumps(head).encode())
    for piece in head["pieces"]:
        project.cache.put("binaries/gfx90a", piece, project.cache.get("binaries/gfx942", piece))
    assert project.miss(request=for_another) == "damaged: its device code is for gfx942, not gfx90a"
    assert "is for gfx942, not gfx90a" in tools.torchext("verify", project.pack(tmp_path / "bad.pack")).stdout


def test_two_packs_differ_by_the_header_and_serve_both_once_merged(project, tmp_path):
    project.load()
    old = project.pack(tmp_path / "old.pack")
    edited = Project(tmp_path / "edited", tmp_path / "another cache")
    (edited.root / "second/factor.h").write_text("#define FACTOR 3\n")
    edited.load()
    new, both = edited.pack(tmp_path / "new.pack"), tmp_path / "both.pack"
    assert "~ factor of a test\n      factor.h differs" in tools.torchext("pack", "diff", old, new).stdout
    tools.document("pack", "merge", old, new, "-o", both)
    store = Store.open([both], tmp_path / "empty")
    assert [factor_of(each.load(strict=True, store=store)) for each in (project, edited)] == [2, 3]
