"""Compiles and launches one kernel of FlyDSL's: with_flydsl.py THREADS"""

import sys

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch


@flyc.kernel
def idle(x: fx.Tensor):
    pass


@flyc.jit
def launch(x: fx.Tensor, threads: fx.Constexpr[int]):
    idle(x).launch(grid=(1, 1, 1), block=(threads, 1, 1))


launch(torch.empty(64, device="cuda"), int(sys.argv[1]))
