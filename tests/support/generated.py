"""Small programs on CPU tensors, each drawn from a seed. On the node, one of a program's parts may change.

A part is `kind | what the module has | the change | lines of the compiled function`, and may have a fifth:
more arguments, for the call numbered `n`. Its names end in `_`, which becomes its number in the program.
`later` is whether it is the part that changes. `A`, `B` and `C` stand for small numbers that differ.
A kind that ends in `?` may be refused, so an unchanged program need not hit.
"""

import random
import re
from typing import NamedTuple

PARTS = r"""
float | | | x = x.clamp(max=f_) * f_ | f_=[0.25, A / 4 + later][n > 0]
float | | | x = F.rms_norm(x * f_, (8,), eps=f_ + 0.01) | f_=[2.0, A / 8 + 3 * later][n > 0]
float | | | x = F.leaky_relu(x - f_, f_) | f_=[0.125, A / 4 + later][n > 0]
float | | | x = x + (f_ if f_ > 1 else -f_) | f_=[0.125, 0.5 + later][n > 0]
float | | | x = torch.add(x, x.sin(), alpha=f_) | f_=[0.125, A / 4 + later][n > 0]
int | | | x = x * i_ + i_ % 2 | i_=[2, A + 2 + later][n > 0]
int | | | x = x.roll(i_, 1) | i_=[1, 2 + later][n > 0]
int | | | x = x + t_.sum() / t_.shape[0] | t_=torch.arange([2.0, 3.0 + later * A][n > 0])
int | | | x = x + t_[:i_].sum() | t_=torch.arange(6.0), i_=[2, 3 + 5 * later][n > 0]
storage | | | a_.add_(1); x = x + (a_ + b_ + c_).sum() |
    **views("a_ b_ c_", 0, 1, None if later else 4)
storage | | | a_.mul_(A); x = x + (a_ + b_).sum() | **views("a_ b_", 0, 1 if later else 4)
storage | | | a_.add_(A); x = x + (a_ * b_).sum() | **views("a_ b_", 2, 3 - 2 * later)
storage | | | a_.add_(A); x = x + (a_ * b_).sum() | **views("a_ b_", 0, None if later else 1)
storage | | | x = x + a_.as_strided((2,), (1,)).sum() | **views("a_", 1 + later)
patch | m_ = layer() | patch(F, "scaled_dot_product_attention", lambda q, k, v, *r, **o: v * A) |
    x = m_(x[:, None])[:, 0]
patch | | patch(torch, "relu", torch.tanh) | x = F.relu(x) + 1
patch | m_ = nn.Softsign() | patch(torch.Tensor, "abs", lambda x: x * x) | x = m_(x)
patch | m_ = nn.GELU() | patch(F, "gelu", lambda x, approximate: x * A) | x = m_(x)
fake | d_ = [torch.float32]\nop_ = define("(int n) -> Tensor", lambda n: torch.arange(n, dtype=d_[0])) |
    d_[0] = torch.int32 | x = x + op_(8)
fake | d_ = [A]\nop_ = define("(Tensor x) -> Tensor", lambda x: x.new_ones(d_[0])) |
    d_[0] = B | x = x + op_(x).shape[0]
effect | op_ = define("(Tensor x) -> Tensor", lambda x: x + 1, logged=True) |
    effect(op_) | op_(x); x = x + 1
fallback | op_ = define("(Tensor x) -> Tensor", lambda x: x * A) | fallback(op_) | x = op_(x)
hooks | m_ = nn.Tanh(); m_.register_forward_hook(lambda m, a, r: r + A)
    \nm_.register_forward_hook(lambda m, a, r: r * B, prepend=later) | | x = m_(x)
hooks | m_ = nn.Tanh(); m_.register_forward_pre_hook(lambda m, a: a[0] + A)
    \nm_.register_forward_pre_hook(lambda m, a: a[0] / B, prepend=later) | | x = m_(x)
hooks | m_ = nn.Tanh() | m_.register_forward_hook(lambda m, a, r: r * A) | x = m_(x)
hooks | m_ = nn.Tanh(); h_ = m_.register_forward_hook(lambda m, a, r: r * A) | h_.remove() | x = m_(x)
dict | d_ = collections.OrderedDict(a=A, b=B, c=C) | d_.move_to_end("a") |
    for v in d_.values(): x = x / 2 + v
dict | d_ = collections.OrderedDict(a=torch.sin, b=torch.exp) | d_.move_to_end("b", last=False) |
    for k in d_: x = d_[k](x.tanh())
dict | d_ = dict(a=A, b=B) | d_["a"] = d_.pop("a") | for v in {**d_}.values(): x = x / 2 + v
dict | d_ = collections.defaultdict(int, a=A, b=B) | d_["a"] = d_.pop("a") | x = x + d_.copy().popitem()[1]
dict | m_ = nn.ModuleDict(dict(a=nn.Tanh(), b=nn.Sigmoid())) | m_["a"] = m_.pop("a") |
    for m in m_.values(): x = m(x)
dict | o_ = types.SimpleNamespace(a=A, b=B) | del o_.a; o_.a = A | for v in vars(o_).values(): x = x / 2 + v
dict | d_ = dict(a=A) | d_["b"] = B | x = x + d_.get("b", C)
set? | | | for k in frozenset({"q", "ke", "val", "outs"}): x = x / 2 + len(k)
set? | s_ = {"q", "ke", "val"} | s_.add("outs") | for k in s_ - {"z"}: x = x / 2 + len(k)
set? | s_ = frozenset({"q", "ke", "val"}) | | x = x + len(next(iter(s_)))
set? | | | x = x + len({"q", "ke", "val"}.pop())
set? | | | x = x + hash("q") % 7
set | s_ = {"q", "ke", "val", "outs"} | s_.remove("q") | x = x + (A if "q" in s_ else B)
set | s_ = {"q", "ke", "val"} | s_.remove("ke"); s_.add("k") | for k in sorted(s_): x = x / 2 + len(k)
set | s_ = {"q", "ke", "val"} | s_.add("a") | k = sorted(s_); torch._dynamo.graph_break(); x = x + len(k[0])
set | E_ = enum.Enum("E_", "a b c"); s_ = {E_.a, E_.b, int, None} | s_.remove(E_.a); s_.add(E_.c) |
    x = x + (A if E_.a in s_ else B)
absent | | define("(Tensor x) -> Tensor", torch.sin, "fused_") | x = x * (A if hasattr(ops, "fused_") else B)
absent | op_ = define("(Tensor x) -> Tensor", torch.sin, "own_") | LIBRARY.define("own_.more(int n) -> int") |
    x = x * (A if hasattr(op_, "more") else B)
untraced | k_ = ["a"]\nclass E_(enum.Enum):\n a, b = "ab"\n @classmethod
    \n def _missing_(c, v): return c(k_[0]) | k_[0] = "b" | x = x + (A if E_("z") is E_.a else B)
untraced | k_ = ["a"]\nclass E_(enum.Enum):\n a = 1\n def __str__(e): return k_[0] | k_[0] = "bb" |
    x = x + len(f"{E_.a}")
untraced | k_ = [A]\nclass K_: pass\no_ = K_()
    \npytree.register_pytree_node(K_, lambda o: ([k_[0]], None), print)
    \nUNDO.callback(pytree._deregister_pytree_node, K_) | k_[0] = B | x = x + pytree.tree_leaves(o_)[0]
untraced? | g_ = functools.singledispatch(lambda n: A) | g_.register(int, lambda n: B) | x = x + g_(1)
untraced? | k_ = [A]; g_ = torch.compiler.allow_in_graph(lambda x: x.new_ones(k_[0])) | k_[0] = B |
    x = x + g_(x).shape[0]
untraced | k_ = [True]\nclass M_(type):\n def __subclasscheck__(c, o): return k_[0]
    \nclass K_(metaclass=M_): pass | k_[0] = False | x = x + (A if issubclass(int, K_) else B)
"""
PRELUDE = """
import collections, enum, functools, types, torch, torch.nn.functional as F, torch.utils._pytree as pytree
from torch import nn
from support.differential import LIBRARY, UNDO, changing, define, effect, fallback, layer, patch, views
ops = getattr(torch.ops, LIBRARY.ns)
"""
_PARTS = [
    [field.strip().replace("\\n", "\n") for field in f"{line} | ".split(" |")]
    for line in re.sub(r"\n +", " ", PARTS.strip()).replace(" \\n", "\\n").splitlines()
]
KINDS = list(dict.fromkeys(part[0].rstrip("?") for part in _PARTS))


class Program(NamedTuple):
    text: str  # the same in both processes
    kinds: list[str]
    changed: int | None  # the part that changes on the node


def generate(seed, kinds=KINDS):
    rng = random.Random(seed)
    chosen = [rng.choice(kinds) for _ in range(rng.choice([1, 2, 2, 3]))]
    parts = [rng.choice([part for part in _PARTS if part[0].rstrip("?") == kind]) for kind in chosen]
    module, body, arguments = [], [], []
    for number, (_, *fields) in enumerate(parts):
        values = dict(zip("ABC", map(str, rng.sample(range(2, 6), 3)), strict=True))
        values["later"] = f"changing({number})"
        text = re.sub(r"\b(A|B|C|later)\b", lambda word, values=values: values[word[0]], "|".join(fields))
        has, change, lines, more = re.sub(
            r"\b([A-Za-z]+)_\b(?<!\.add_)(?<!\.mul_)", rf"\1_{number}", text
        ).split("|")[:4]
        module += [has, f"if changing({number}): {change or 'pass'}"]
        body.append(lines)
        arguments += [more] if more else []
    names = sorted(set(re.findall(r"\b[a-z]_\d\b", " ".join(arguments))))
    text = "\n".join(
        [PRELUDE, *module, "\n    ".join([f"def call({', '.join(['x', *names])}):", *body, "return x"])]
    )
    text += f"\ndef arguments(n): return dict({', '.join(arguments)})\n"
    return Program(
        text, [part[0] for part in parts], rng.randrange(len(parts)) if rng.random() < 0.6 else None
    )
