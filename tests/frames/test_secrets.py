"""Random secrets are planted in a program's variables, arguments, configs and batches, and looked for."""

import json
import os
import random
import re
import string
import sys
import zipfile
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from support import tools
from support.fake_hip import MI300X
from support.frames import LITE, imported, is_close, needs_frames, outcome, serving
from support.node import RocmNode
from torchext.compiler.frontend import recipe_of
from torchext.compiler.request import KernelRequest, Unservable
from torchext.graphs.entry import Entry
from torchext.keys.withholding import Words, digested
from torchext.lookup.role import Role
from torchext.store import Store

PROGRAM = tools.TESTS / "support/commands/secretive.py"
LETTERS = string.ascii_letters + string.digits


def plant(seed):
    """Some are names, and some need escapes. Each has a core that outlasts the program's changes to it."""
    rng = random.Random(seed)
    ends = ["", "", " isn't", ' "a" #1', "\\n", "é"]
    return ["k" + "".join(rng.choices(LETTERS, k=20 + seed)) + rng.choice(ends) for _ in range(32)]


def leaks(places, *seeds):
    cores = [each[4:16].lower() for seed in seeds for each in plant(seed)]
    return [
        (name, core)
        for name, data in places.items()
        for core in cores
        if core.encode() in data.lower() or core[::-1].encode() in data.lower()
    ]


def files(folder):
    return {str(each): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@needs_frames
@pytest.mark.slow
def test_no_secret_is_in_the_pack_the_caches_or_the_output(tmp_path):
    places, pack, job = {}, tmp_path / "job.pack", ["--", sys.executable, PROGRAM]

    def torchext(gpus, seed, *arguments):
        (planted := tmp_path / "planted.json").write_text(json.dumps([*plant(seed)[:-1], plant(1)[-1]]))
        node = RocmNode(tmp_path, gpus)
        env = {"PLANTED": planted, "TORCHEXT_CODEGEN": "triton", "XDG_STATE_HOME": node.directory / "state"}
        done = node.torchext(*arguments, *job, env=env, check=False)
        places.update(files(node.cache) | files(node.directory / "state"))
        places[arguments[0]] = (done.stdout + done.stderr).encode()
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    built = torchext([], 1, "build", "--json", "--arch=mi300x", "-o", pack)
    with zipfile.ZipFile(pack) as archive:
        places |= {name: archive.read(name) for name in archive.namelist()}
    [gated] = torchext([], 2, "verify", "--json", pack)["starts"]
    flags = ["--json", "--skip-tracing", "--metrics", tmp_path / "job.prom"]
    started = torchext([MI300X], 1, "run", "--pack", pack, *flags)["stats"]
    places["metrics"] = (tmp_path / "job.prom").read_bytes()

    assert leaks(places, 1, 2) == []
    assert started["frame_hits"] == built["frames"] >= 10
    assert {miss["reason"] for miss in started["details"]} == {"cannot be stored"}
    assert gated["frame_misses"]["outside its guards"] >= 8
    assert "L['config']." in str(gated["frame_details"])


@needs_frames
@pytest.mark.parametrize("name", ["of_a_config", "of_a_batch", "of_attributes", "Experts"])
def test_a_frame_binds_to_the_live_strings_and_misses_for_others(tmp_path, name):
    (planted := tmp_path / "planted.json").write_text("[]")
    store = Store.open([], tmp_path / "store")

    def run(seed, backend=None):
        with (
            mock.patch.dict(os.environ, PLANTED=str(planted), DEVICE="cpu"),
            imported(secretive=PROGRAM.read_text()) as program,
        ):
            calls = {getattr(each[0], "__name__", "Experts"): each for each in program.calls(plant(seed))}
            function, *arguments = calls[name]
            call = torch.compile(function, backend=backend, options=LITE) if backend else function
            return outcome(call, [torch.ones(4), *arguments])

    with serving(store, Role.BUILD) as built:
        run(1, built.backend)
    assert built.traced == []
    with serving(store, Role.NODE, traces=False) as same:
        assert is_close(run(1, same.backend), run(1))
    with serving(store, Role.NODE) as other:
        assert is_close(run(2, other.backend), run(2))
    assert (same.why, same.hits - other.hits, "L['" in other.why) == ("", 1, True)
    assert leaks(files(store.cache.path) | {"misses": str(other.misses).encode()}, 1, 2) == []


USES = """
f"<{s}>" | f"{s!r:>40}" | s + "!" | "%s" % s | s.upper() | s[1:] | s.encode() | s.split("k") | (s, [s], {s})
{s: 1} | frozenset([s]) | slice(s) | re.compile(s) | Kind(s) | ValueError(s) | lambda: s
sorted(table) | str(table) | print(s) | [*vars(holder)] | path.name | pattern.pattern
setattr(holder, s, x) | setattr(holder, "last", s) | table.pop(s) | table.update({s + "!": x})
getattr(os, s, 0) | os.getenv(s) | Kind.ONLY.value | logger.name | logger is holder
"""
USING = """
import enum, logging, os, pathlib, re, types
Kind = enum.Enum("Kind", {"ONLY": (SECRET := os.environ["SECRET"])}, module=__name__)
table, holder = {SECRET: 1}, types.SimpleNamespace(**{SECRET: 1})
logger, path, pattern = logging.getLogger(SECRET), pathlib.Path(SECRET), re.compile(SECRET)
def call(x, s): return x + 1, (%s)
"""


@needs_frames
def test_no_use_of_a_string_stores_or_shows_it(tmp_path):
    """Each has a function of its own, since one that is not stored would hide the others."""
    store, said = Store.open([], tmp_path), {}
    for use in re.split(r" \| |\n", USES.strip()):
        for seed, role in ((1, Role.BUILD), (2, Role.VERIFY)):
            with (
                mock.patch.dict(os.environ, SECRET=(secret := plant(seed)[0][:20])),
                imported(program=USING % use) as program,
                serving(store, role) as seen,
            ):
                torch.compile(program.call, backend=seen.backend, options=LITE)(torch.ones(1), secret)
            said[use, seed] = str([seen.traced, seen.misses]).encode()
    assert leaks(files(tmp_path) | said, 1, 2) == []
    assert len([*store.keys("frames/gfx942")]) > 15


@triton.jit
def announces(pointer, PREFIX: tl.constexpr):
    tl.device_print(PREFIX, tl.load(pointer))


def test_a_kernel_prints_only_what_is_in_the_source():
    def recipe(prefix):
        source = ASTSource(announces, {"pointer": "*fp32", "PREFIX": "constexpr"}, {"PREFIX": prefix})
        return recipe_of(KernelRequest(source, "gfx942", {}))

    assert "the loss so far" in recipe("the loss so far").sources["gfx942"]
    with pytest.raises(Unservable, match="a string from outside the source"):
        recipe(plant(1)[0][:20])


@needs_frames
def test_a_build_takes_no_graph_that_was_stored_with_its_strings(tmp_path):
    store = Store.open([], tmp_path)

    def misses(role):
        with serving(store, role) as seen:
            torch.compile(lambda x: x.sin(), backend=seen.backend, options=LITE)(torch.ones(4))
        return [miss.kind for miss in seen.misses].count("graph")

    with torch.compiler.config.patch(cache_key_tag="cuda"):  # a word of torch's, so the key stays whole
        assert (misses(Role.BUILD), misses(Role.BUILD)) == (1, 0)
        [name] = store.keys("graphs/gfx942")
        entry = Entry.from_bytes(store.get("graphs/gfx942", name))
        with mock.patch("torchext.keys.key.Key.digest", entry.key.digest):
            earlier = replace(entry, key=replace(entry.key, clear_digest=""), depends=None)
            store.cache.put("graphs/gfx942", name, earlier.to_bytes())
            assert (misses(Role.VERIFY), misses(Role.BUILD)) == (0, 1)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("L['x']['layers.12.experts'].layers is 'mean'", None),
        ("torch's b'layers' isn't \"cuda:0\"", None),
        ("L['x']['hunter2'].hunter2 is b'hunter2'", "L['x'][<text>].<text> is <text>"),
        (repr(["it's", 'a "b"\\', "1234567", "xxxx"]), "[<text>, <text>, <text>, <text>]"),
    ],
)
def test_only_words_of_the_code_are_shown(text, shown):
    words = Words([compile("x.layers, 'experts'", "<code>", "eval")])
    assert words.shown(text) == (shown or text)
    assert words.withhold(words.withhold(text)) == words.withhold(text)
    assert digested(words.withhold(repr([text]))) == digested(repr([text]))


def test_a_part_of_a_word_is_in_the_source():
    words = Words([compile("x.decoder_width", "<code>", "eval")])
    assert [words.is_in_source(each) for each in ("width", "height")] == [True, False]
