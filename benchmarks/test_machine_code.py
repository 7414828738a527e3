import statistics

from racing import kernels
from support.corpus import TARGETS
from support.corpus.case import disassemble
from torchext.compiler.codegen import choose_codegen
from torchext.compiler.lowering import emit_llvm_ir
from torchext.compiler.pressure import Pressure
from torchext.compiler.slices import compile_ir


def test_clang_beside_tritons_llvm(benchmark, results, corpus):
    ratios = {target: [] for target in TARGETS}

    def compare_all():
        for case in kernels.load_corpus(corpus):
            recipe = case.recipe()
            for target in TARGETS:
                source = emit_llvm_ir(recipe, target)
                clang, triton = (compile_ir(source, choose_codegen(name)) for name in ("clang", "triton"))
                ratios[target].append(len(disassemble(clang.code)) / len(disassemble(triton.code)))
                if worse := Pressure.of(clang).shortfall(Pressure.of(triton)):
                    results.note("Where clang's slice is worse", Kernel=case.name, Target=target, clang=worse)

    benchmark.pedantic(compare_all, rounds=1)
    ratios["all"] = [ratio for target in TARGETS for ratio in ratios[target]]
    for target, each in ratios.items():
        row = {"Geometric_mean": f"{statistics.geometric_mean(each):.3f}", "Worst": f"{max(each):.2f}"}
        results.note(
            "clang's instructions over those of Triton's LLVM", Target=target, Slices=len(each), **row
        )
