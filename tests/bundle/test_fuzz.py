"""A short seeded run. For a long one: FUZZ_SECONDS=600 pytest tests/bundle/test_fuzz.py -s"""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from support.stock_kernels import packed, stock_bundle
from torchext.compiler.toolchain import find_clangs

CSRC = Path(__file__).parents[2] / "csrc"


def clang_with_libfuzzer():
    for found in find_clangs():
        if found.toolchain:
            asked = subprocess.run(
                [found.clang, "-print-resource-dir"], capture_output=True, text=True, check=True
            )
            if any(Path(asked.stdout.strip()).glob("lib/*/libclang_rt.fuzzer*")):
                return found.clang
    return pytest.skip("needs clang's libFuzzer (libclang-rt-N-dev)")


@pytest.mark.clang
def test_the_readers_survive_fuzzing_under_sanitizers(tmp_path):
    fuzzer, corpus = tmp_path / "fuzzer", tmp_path / "corpus"
    flags = ["-std=c++17", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    flags += ["--driver-mode=g++", "-D_GLIBCXX_ASSERTIONS", f"-I{CSRC}/include", f"-I{CSRC}/loader"]
    subprocess.run(
        [clang_with_libfuzzer(), *flags, Path(__file__).with_name("fuzz_reader.cpp"), "-o", fuzzer],
        check=True,
    )
    bundle = stock_bundle("gfx942:xnack-")
    hollow = replace(
        bundle, slices=tuple(replace(bundle.slices[0], target=t, code=b"x") for t in ("gfx90a", "gfx942"))
    )
    assuming = replace(bundle, signature=(("out", "*fp32:16:2g"), ("x", "*fp32"), ("count", "i32:8")))
    seeds = [packed(assuming.entries()), packed(hollow.entries()), bundle.slices[0].code, b"CCOB\3\0\1\0"]
    corpus.mkdir()
    for index, seed in enumerate(seeds):
        (corpus / str(index)).write_bytes(seed)

    seconds = os.environ.get("FUZZ_SECONDS")
    length = f"-max_total_time={seconds}" if seconds else "-runs=30000"
    done = subprocess.run(
        [fuzzer, corpus, "-seed=1", length, "-timeout=60", "-max_len=16384"],
        capture_output=True,
        cwd=tmp_path,
    )
    output = done.stderr.decode(errors="replace")
    assert done.returncode == 0, output[-4000:]
    summary = re.search(r"#\d+\s+DONE\s+cov: (\d+).*", output)
    print(summary[0])
    assert int(summary[1]) > int(re.search(r"INITED cov: (\d+)", output)[1]) > 100
