import json
import os
import shutil
from pathlib import Path

import pytest

import torchext
from support import kernels, tools
from support.corpus import direct
from torchext.compiler.foreign_ir import ForeignIr
from torchext.errors import BuildError, UsageError

PLAIN = """target triple = "amdgcn-amd-amdhsa"
define amdgpu_kernel void @fill(ptr addrspace(1) %out, float %value, i64 %n) #0 {
  %i = call i32 @llvm.amdgcn.workitem.id.x()
  %at = getelementptr float, ptr addrspace(1) %out, i32 %i
  %scaled = fmul float %value, 2.0
  store float %scaled, ptr addrspace(1) %at
  ret void
}
declare i32 @llvm.amdgcn.workitem.id.x()
attributes #0 = { "amdgpu-flat-work-group-size"="1,128" }
"""
CODEGENS = ["triton", pytest.param("clang", marks=pytest.mark.clang)]


def tritons_file(name, target, directory, with_metadata=False):
    [case] = (case for case in direct.cases() if case.name == name)
    compiled = case.stock(target)
    for path in map(Path, compiled.metadata_group.values()):
        if path.suffix == ".llir" or (with_metadata and path.suffix == ".json"):
            shutil.copy(path, directory / f"kernel{path.suffix}")
    return directory / "kernel.llir", compiled


@pytest.mark.parametrize("codegen", CODEGENS)
def test_ir_that_ignores_the_wave_size_builds_for_both(tmp_path, codegen):
    (tmp_path / "fill.ll").write_bytes(PLAIN.replace("\n", "\r\n").encode("utf-8-sig"))
    kernel = torchext.compile_llvm_ir(tmp_path / "fill.ll", archs="gfx90a,gfx1100", codegen=codegen)
    assert [kind for _, kind in kernel.signature] == ["*void", "fp32", "i64"]
    assert {s.target: (s.launch.warps, s.launch.lds) for s in kernel.bundle.slices} == {
        "gfx90a": (2, 0),
        "gfx1100": (4, 0),
    }


@pytest.mark.parametrize("codegen", CODEGENS)
def test_tritons_ir_takes_its_lds_from_the_file_beside_it(tmp_path, codegen):
    path, compiled = tritons_file("softmax", "gfx90a", tmp_path, with_metadata=True)
    kernel = torchext.compile_llvm_ir(path, archs="gfx90a,gfx942", codegen=codegen)
    assert [s.launch.lds for s in kernel.bundle.slices] == [compiled.metadata.shared] * 2
    assert len(kernel.signature) == 3
    if codegen == "triton":
        assert kernels.machine_code(kernel.bundle.slices[0].code) == kernels.machine_code(compiled.kernel)


def test_dynamic_lds_of_unknown_size_gets_all_of_it(tmp_path):
    path, _ = tritons_file("softmax", "gfx90a", tmp_path)
    with pytest.warns(UserWarning, match="dynamic LDS of an unknown size"):
        assert torchext.compile_llvm_ir(path, archs="gfx90a").bundle.slices[0].launch.lds == 65536
    assert torchext.compile_llvm_ir(path, archs="gfx90a", lds=16).bundle.slices[0].launch.lds == 16


@pytest.mark.parametrize(
    ("name", "origin", "target", "wording"),
    [
        ("softmax", "gfx942", "gfx1100", "wave size of 64, and gfx1100 has 32"),
        ("softmax", "gfx1100", "gfx90a", "wave size of 32, and gfx90a has 64"),
        ("quantise_fnuz", "gfx942", "gfx942,gfx950", "fp8 formats"),
        ("matmul_int8", "gfx942", "gfx90a", "an intrinsic that gfx90a lacks"),
    ],
)
def test_ir_that_does_not_fit_a_target_is_refused(tmp_path, name, origin, target, wording):
    path, _ = tritons_file(name, origin, tmp_path)
    with pytest.raises(BuildError, match=wording):
        torchext.compile_llvm_ir(path, archs=target, lds=4096)


def test_a_wave_size_that_matters_and_does_not_show_must_be_given(tmp_path):
    text = PLAIN.replace("%at =", "%first = call i32 @llvm.amdgcn.readfirstlane.i32(i32 %i)\n%at =")
    (tmp_path / "k.ll").write_text(text)
    with pytest.raises(BuildError, match="give the wave size"):
        torchext.compile_llvm_ir(tmp_path / "k.ll", archs="gfx942")
    assert torchext.compile_llvm_ir(tmp_path / "k.ll", archs="gfx942", wave_size=64).targets == ("gfx942",)


@pytest.mark.parametrize(
    ("data", "wording"), [(b"", "defines 0"), (b"BC\xc0\xde", "bitcode"), (b"\x80", "cannot read")]
)
def test_a_file_that_is_not_one_kernel_is_refused(tmp_path, data, wording):
    (tmp_path / "k.ll").write_bytes(data)
    with pytest.raises(UsageError, match=wording):
        torchext.compile_llvm_ir(tmp_path / "k.ll")


@pytest.mark.parametrize("codegen", CODEGENS)
def test_the_ir_of_older_tritons_builds(tmp_path, codegen):
    resource = "ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1"
    store = "void @llvm.amdgcn.raw.ptr.buffer.store.f32"
    text = PLAIN.replace(
        "store float %scaled, ptr addrspace(1) %at",
        f"%0 = call {resource}(ptr addrspace(1) %at, i16 0, i32 %i, i32 159744)\n"
        f"call {store}(float %scaled, ptr addrspace(8) %0, i32 0, i32 0, i32 0)",
    ).replace("%n) #0 {", "%n) #0 {\nentry:")
    text += f"declare {resource}(ptr addrspace(1), i16, i32, i32)\n"
    text += f"declare {store}(float, ptr addrspace(8), i32, i32, i32)\n"
    text += '!nvvm.annotations = !{!0}\n!0 = !{ptr @fill, !"kernel", i32 1}\n'
    (tmp_path / "k.ll").write_text(text)
    assert torchext.compile_llvm_ir(tmp_path / "k.ll", archs="gfx90a", codegen=codegen).targets == ("gfx90a",)


@pytest.mark.parametrize(
    ("values", "wording"),
    [
        ({"arch": ["amdgcn-amd-amdhsa", "gfx1030", ""]}, "wave size of 32, and gfx90a has 64"),
        ({"shared": "1024"}, 'shared is "1024" in .*k.json'),
        ({"global_scratch_size": -1}, "global_scratch_size is -1"),
        ({"global_scratch_align": [8]}, r"global_scratch_align is \[8\]"),
        ({"enable_fp_fusion": "false"}, "true or false"),
    ],
)
def test_an_odd_value_beside_the_ir_is_understood_or_named(tmp_path, values, wording):
    (tmp_path / "k.ll").write_text(PLAIN)
    (tmp_path / "k.json").write_text(json.dumps({"name": "fill", "shared": 0, **values}))
    with pytest.raises((BuildError, UsageError), match=wording):
        torchext.compile_llvm_ir(tmp_path / "k.ll", archs="gfx90a")


def test_ir_for_gfx12_loses_the_attributes_that_triton_removes_there(tmp_path):
    path, _ = tritons_file("transpose", "gfx1100", tmp_path, with_metadata=True)
    sources = ForeignIr.read(path).for_targets(("gfx1101", "gfx1200"))
    assert ["amdgpu-no-workgroup-id-z" in each.text for each in sources] == [True, False]


def test_the_command_writes_a_fat_kernel_or_a_pack(tmp_path):
    (tmp_path / "k.ll").write_text(PLAIN)
    first = tools.document("build", "k.ll", "--arch", "mi250,mi300x", "-o", "k.hipfb", cwd=tmp_path)
    second = tools.document("build", "k.ll", "--arch", "mi250,mi300x", "-o", "k.pack", cwd=tmp_path)
    assert (first["built"], second["built"], second["cached"]) == (2, 0, 2)
    assert torchext.FatKernel.load(tmp_path / "k.hipfb").targets == ("gfx90a", "gfx942")
    assert tools.torchext("verify", tmp_path / "k.pack").returncode == 0


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: (path.touch(), os.truncate(path, 100 << 30)), r"the limit is \d+ MiB"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_a_file_without_a_near_end_is_not_read(tmp_path, make, words):
    make(tmp_path / "endless.ll")
    with pytest.raises(UsageError, match=words):
        ForeignIr.read(tmp_path / "endless.ll")
    (tmp_path / "fill.ll").write_text(PLAIN)
    make(tmp_path / "fill.json")
    with pytest.warns(UserWarning, match=words):
        assert ForeignIr.read(tmp_path / "fill.ll").metadata == {}
