"""Many ways to read one value, some of which Dynamo does not guard. A frame hits until the value changes."""

import os
import re
import sys
from contextlib import suppress
from unittest import mock

import pytest
import torch

from support.frames import LITE, RELEASE, imported, is_close, needs_frames, serving
from torchext import StrictMiss
from torchext.lookup.role import Role
from torchext.store import Store

pytestmark = [needs_frames, pytest.mark.slow]
IMPORTS = """
import abc, collections.abc, dataclasses, enum, functools, inspect, operator, os, re, sys, threading, types
import typing, weakref
import numpy as np, torch
from torch import nn
LIMIT = sys.getrecursionlimit()
def library(): return torch.library.Library("reads", "FRAGMENT")
"""
# What there is | what is read | the change
CASES = r"""
def f(): pass | len(f.__name__) | f.__name__='abc'
def f(): 'a' | len(f.__doc__) | f.__doc__='abc'
class A: 'a' | len(A.__doc__) | A.__doc__='abc'
class A: pass | len(A.__name__) | A.__name__='abc'
class A:\n x:int | len(A.__annotations__) | A.__annotations__['y']=int
def f(a:int): pass | len(f.__annotations__) | f.__annotations__['y']=int
def f(a): pass | len(inspect.signature(f).parameters) | f.__signature__=inspect.signature(lambda a,b:0)
def f(): pass\nf.k=1 | f.k | f.k=2
class E(enum.Enum): A=1\nE.A.k=1\ne=E.A | e.k | E.A.k=2
class E(enum.Enum): A=1\nE.A.k=1 | E.A.k | E.A.k=2
class E(enum.Enum): A=1\nE.A.k=1 | E(1).k | E.A.k=2
d=collections.defaultdict(int) | d.copy()['a'] | d.default_factory=lambda:3
@dataclasses.dataclass(frozen=True)\nclass A: k:int=1\na=A() | a.k | object.__setattr__(a,'k',2)
class A: __slots__=('k',)\na=A() | getattr(a,'k',0) | a.k=2
class A: __slots__=('k',)\na=A()\ndef g():\n try: return a.k\n except AttributeError: return 0 | g() | a.k=2
t=threading.local() | getattr(t,'k',0) | t.k=2
t=threading.local(); t.k=1 | t.k | t.k=2
s=types.SimpleNamespace(a=1) | len(vars(s)) | s.b=2
class A: pass\na=A() | len(a.__dict__) | a.b=2
class A: pass\na=A() | a.__dict__.get('b',0) | a.b=2
class A: pass\na=A() | isinstance(a,collections.abc.Mapping) | collections.abc.Mapping.register(A)
class A: pass\na=A() | callable(a) | A.__call__=print
class A: pass\na=A() | bool(a) | A.__len__=lambda s:0
class A: pass\na=A();b=A() | a is b | b=a
class A: pass\na=A();b=a | a is b | b=A()
def f(): pass\ng=f | f is g | g=types.FunctionType(f.__code__,globals())
r=re.compile('a') | r.match('a') is None | r=re.compile('b')
d={'a':1,'b':2} | list(d.values())[0] | d={'b':2,'a':1}
d={'a':1} | len(d) | d['b']=2
d={'a':1} | bool(d) | d.clear()
d={'a':1} | dict(d).get('z',0) | d['z']=1
d={'a':1}; e={} | sum(e.get(k,0) for k in d) | e['a']=1
d={(1,2):1} | d.get((3,4),0) | d[3,4]=1
p=types.MappingProxyType(d:={'a':1}) | p.get('b',0) | d['b']=1
N='FR_X' | len(os.environ.get(N,'')) | os.environ[N]='ab'
os.environ['FR_Y']='1' | int(os.getenv('FR_Y')) | os.environ['FR_Y']='2'
os.environ['FR_Z']='1' | int(os.environ['FR_Z']) | os.environ['FR_Z']='2'
a=np.array([1.0]) | torch.from_numpy(a) | a[0]=2
a=np.float32(1) | a | a=np.float32(2)
t=torch.tensor(1.0) | t | t.fill_(2)
t=torch.ones(1); t.k=1 | t.k | t.k=2
t=torch.ones(1,requires_grad=True) | t.grad is None | t.grad=torch.ones(1)
t=torch.ones(1,requires_grad=True) | t.is_leaf | t=t*1
t=torch.ones(1) | t._base is None | t=torch.ones(2)[:1]
t=torch.ones(8)[:4] | t.storage_offset() | t=torch.ones(8)[4:]
t=torch.ones(1) | isinstance(t,nn.Parameter) | t=nn.Parameter(t,False)
m=nn.Linear(1,1) | len(list(m.parameters())) | m.extra=nn.Parameter(torch.ones(1))
m=nn.Sequential(nn.ReLU()) | len(list(m.modules())) | m[0].sub=nn.ReLU()
m=nn.ModuleDict({'a':nn.ReLU()}) | 'b' in m | m['b']=nn.ReLU()
m=nn.Linear(1,1)\ndef g():\n try: return m.later.numel()\n except AttributeError: return 0 |
    g() | m.register_buffer('later',torch.ones(2))
m=nn.Linear(1,1) | hasattr(m,'later') | m.later=nn.ReLU()
m=nn.Identity(); m.register_forward_hook(lambda m,a,r:r*2) |
    m(x) | m._forward_hooks[next(iter(m._forward_hooks))]=lambda m,a,r:r*3
m=nn.Identity(); h=m.register_forward_hook(lambda m,a,r:r*2) | m(x) | h.remove()
m=nn.Identity(); h=m.register_forward_pre_hook(lambda m,a,k=None:None if k is None else ((a[0]*2,),k)) |
    m(x) | m._forward_pre_hooks_with_kwargs[h.id]=True
m=nn.Identity() | m(x) | m._compiled_call_impl=lambda x:x*2
m=nn.Identity() | m(x) | m._call_impl=lambda x:x*2
class A: pass\na=A();w=weakref.ref(a) | w() is None | del a
g=operator.itemgetter(0) | g((1,2)) | g=operator.itemgetter(1)
class D:\n k=1\n def __get__(s,o,t): return s.k\nclass A: d=D()\na=A() | a.d | vars(A)['d'].k=2
class B: k=1\nclass A: b=B()\nclass M(A): pass | M().b.k | A.b.k=2
class B: k=1\nclass A: b=B | A().b.k | B.k=2
class A:\n def f(s): return 1\nclass B(A):\n def f(s): return super().f()\nb=B() | b.f() | A.f=lambda s:2
def g():\n try: return later\n except NameError: return 0 | g() | later=1
pass | globals().get('later',0) | later=1
c=torch.autocast('cpu',enabled=False)\ndef g(x):\n with c: return (x[None]@x[:,None]).dtype==torch.float32 |
    g(x) | c._enabled=True
K=typing.Union[int,str] | isinstance(1.0,K) | K=typing.Union[int,float]
s={1,2} | len(s&{3}) | s.add(3)
class S(str): pass\ns=S('a') | len(s) | s=S('ab')
r=range(3) | r.stop | r=range(4)
d=collections.OrderedDict(a=1,b=2) | [*d.values()][0] | d.move_to_end('a')
d=collections.OrderedDict(a=1,b=2) | next(reversed(d))=='a' | d.move_to_end('a')
class D(collections.OrderedDict): pass\nd=D(a=1,b=2) | [*d.values()][0] | d.move_to_end('a')
class A: d=collections.OrderedDict(a=1,b=2) | [*A().d.values()][0] | A.d.move_to_end('a')
d={'a':1,'b':2} | [*d.copy().values()][0] | d={'b':2,'a':1}
d={'a':1,'b':2} | [*{**d}.values()][0] | d={'b':2,'a':1}
d={'a':1,'b':2} | d.copy().popitem()[1] | d={'b':2,'a':1}
d={'a':1,'b':2} | str(d).index('a') | d={'b':2,'a':1}
d={'a':1,'b':2}\ndef g(**k): return [*k.values()][0] | g(**d) | d={'b':2,'a':1}
d=collections.defaultdict(int,a=1,b=2) | d.copy().popitem()[1] | d['a']=d.pop('a')
d=collections.defaultdict(int,a=1,b=2) | [*dict(d).values()][0] | d['a']=d.pop('a')
s=types.SimpleNamespace(a=1,b=2) | [*vars(s).values()][0] | del s.a; s.a=1
m=nn.ModuleDict({'a':nn.Tanh(),'b':nn.ReLU()}) | [*m.values()][0](x) | m['a']=m.pop('a')
m=nn.Linear(2,1) | next(m.parameters()).numel() | m._parameters['weight']=m._parameters.pop('weight')
m=nn.Identity(); h=m.register_forward_hook(lambda m,a,r:r*2); m.register_forward_hook(lambda m,a,r:r+1) |
    m(x) | m._forward_hooks.move_to_end(h.id)
m=nn.Identity(); h=[m.register_forward_pre_hook(f) for f in (lambda m,a:a[0]*2,lambda m,a:a[0]+1)] |
    m(x) | m._forward_pre_hooks.move_to_end(h[0].id)
s=frozenset([1,9]) | [*s][0] | s=frozenset([9,1])
s={'a','b','c'} | 'a' in s | s={'d','b','c'}
s={'a','b','c'} | len(sorted(s)[0]) | s={'aa','b','c'}
L=library() | hasattr(torch.ops.reads,'a') | L.define('a(Tensor x)->Tensor')
L=library(); n=torch.ops.reads | getattr(n,'a',None) is None | L.define('a(Tensor x)->Tensor')
L=library()\ndef g():\n try: return torch.ops.reads.a is None\n except AttributeError: return 2 |
    g() | L.define('a(Tensor x)->Tensor')
L=library(); L.define('a(Tensor x)->Tensor') | hasattr(torch.ops.reads.a,'b') | L.define('a.b(int x)->Tensor')
m=sys.modules[__name__] | hasattr(m,'a') | a=1
m=sys.modules[__name__]; a=1 | hasattr(m,'a') | del a
@typing.runtime_checkable\nclass P(typing.Protocol): k:int\nclass A: pass\na=A() | isinstance(a,P) | a.k=1
sys.setrecursionlimit(3000) | sys.getrecursionlimit() | sys.setrecursionlimit(3001)
K=[1]\nclass V:\n def __init__(s): s.k=K[0]\nclass A:\n v=property(lambda s:V())
 \n def __getattribute__(s,n): return super().__getattribute__(n)\na=A() | a.v.k | K[0]=2
def f(a,b=1): return b | f(0) | f.__defaults__=(1,2)
class A: pass | len(A.__qualname__) | A.__qualname__='abc'
def f(): pass | len(f.__module__) | f.__module__='abc'
m=sys.modules['listed']=types.ModuleType('listed'); m.a=1 | len(dir(m)) | m.b=1
m=sys.modules['listed']=types.ModuleType('listed') | 'a' in dir(m) | m.a=1
m=sys.modules[__name__]; K=[1]\ndef __getattr__(n): return K[0] if n=='a' else getattr(0,n) | m.a | K[0]=2
K=[1]\nclass E(enum.Enum):\n A=1; B=2\n @classmethod\n def _missing_(c,v): return c(K[0]) |
    E(7).value | K[0]=2
K=[1]\nclass M(type):\n def __instancecheck__(c,o): return K[0]==1\nA=M('A',(),{})\nclass B: pass\na=B() |
    isinstance(a,A) | K[0]=2
K=[1]\nclass M(type):\n def __getattr__(c,n): return K[0] if n=='k' else getattr(0,n)\nA=M('A',(),{}) |
    A.k | K[0]=2
K=['a']\nclass M(type):\n def __repr__(c): return K[0]\nclass A(metaclass=M): pass | len(f'{A}') | K[0]='ab'
K=['a']\nclass E(enum.Enum):\n A=1\n def __str__(s): return K[0] | len(f'{E.A}') | K[0]='ab'
K=['a']\nclass A:\n def __repr__(s): return K[0]\na=A() | len(repr(a)) | K[0]='ab'
K=[1]\nclass E(enum.Enum):\n A=1\n def __bool__(s): return K[0]==1 | 1 if E.A else 2 | K[0]=2
K=[1]\nclass A:\n def __class_getitem__(c,k): return K[0] | A[0] | K[0]=2
K=[1]\nclass A:\n def __getattribute__(s,n): return K[0] if n=='k' else object.__getattribute__(s,n)\na=A() |
    a.k | K[0]=2
K=[1]\nclass D:\n def __get__(s,o,t): return K[0]\nclass A: d=D()\na=A() | a.d | K[0]=2
K=[1]\nclass A:\n def __index__(s): return K[0]\na=A() | (4,5,6)[a] | K[0]=2
K=[1]\n@dataclasses.dataclass(frozen=True)\nclass A:\n k:int\n def __eq__(s,o): return K[0]==1 |
    A(1)==A(2) | K[0]=2
K=[1]\nclass A(abc.ABC):\n __subclasshook__=classmethod(lambda c,o:K[0]==1)\nissubclass(int,A) |
    issubclass(int,A) | K[0]=2; A._abc_caches_clear()
K=[1]\nclass A:\n def __len__(s): return K[0]\na=A() | len(a) | K[0]=2
K=[1]\nclass E(enum.Enum):\n A=1\n def __format__(s,f): return 'a'*K[0] | len(f'{E.A:x}') | K[0]=2
"""
# Where these are read, torch breaks the graph or cannot cache it, so there may be no frame to hit.
UNTRACED = {
    "torch.autocast": RELEASE < (2, 14),
    "[*vars(s).values()]": RELEASE < (2, 12),
    "__index__": RELEASE < (2, 12),
    "__annotations__": sys.version_info >= (3, 14),
}


@pytest.mark.parametrize(
    "case",
    # Torch 2.11 fails on a metaclass's `__getattr__`.
    [
        each
        for each in re.split(r"\n(?! )", CASES.strip())
        if RELEASE > (2, 11) or "__getattr__(c," not in each
    ],
)
def test_a_change_misses_or_gives_eagers_result(tmp_path, case):
    setup, expression, change = re.split(r" \|\s+", case.replace("\\n", "\n"))
    store = Store.open([], tmp_path)

    def run(change="", backend=None):
        text = f"{IMPORTS}{setup}\ndef call(x): return x + ({expression})"
        with mock.patch.dict(os.environ), imported(program=text) as program:
            exec(change, vars(program))
            call = torch.compile(program.call, backend=backend, options=LITE) if backend else program.call
            try:
                return call(torch.ones(1))
            finally:
                sys.setrecursionlimit(program.LIMIT)
                if hasattr(program, "L"):
                    program.L._destroy()

    with serving(store, Role.BUILD) as seen:
        run(backend=seen.backend)
    traces = any(word in case for word, is_untraced in UNTRACED.items() if is_untraced)
    assert traces or not seen.traced, "\n".join(seen.traced)
    with serving(store, Role.NODE, traces=traces) as seen, suppress(StrictMiss):
        before = run(backend=seen.backend)
    assert traces or (seen.why, seen.hits > 0) == ("", True)
    torch.testing.assert_close(before, run())
    expected = run(change)
    assert not is_close(expected, before), "the change must matter"
    with serving(store, Role.NODE, traces=traces) as seen, suppress(StrictMiss):
        torch.testing.assert_close(run(change, seen.backend), expected)


SETS = """
class E(enum.Enum): A=1; B=2
class A: pass
S, F, ENUMS, KINDS, a = {'a','bb','ccc'}, frozenset({'a','bb',None}), {E.A,E.B}, {int,A}, A()
class Cached(enum.Enum):
    A=1
    @classmethod
    @functools.cache
    def _missing_(c,v): return c.A
Cached(2)
"""


def refusals(tmp_path, expression, **options):
    with (
        imported(program=f"{IMPORTS}{SETS}def call(x): return x + 1, ({expression})") as program,
        serving(Store.open([], tmp_path), Role.BUILD) as seen,
    ):
        torch.compile(program.call, backend=seen.backend, options=LITE, **options)(torch.ones(1))
    return " ".join(seen.traced)


@pytest.mark.parametrize(
    "expression",
    """[len(n) for n in S]; [*F]; tuple(ENUMS); list(KINDS); S.copy().pop(); ''.join(S); str(F)
    next(iter(S-{'a'})); [*({'a':1,'bb':2}.keys()&S)]; dict.fromkeys(S); sorted(S,key=bool); max(S,key=bool)
    sorted(zip(S,range(3))); dict({('a',1),('b',2)}); [n for n in {'a','b','c'}]; sorted(enumerate(S))
    sorted(map(str,[S])); hash('a')%2; hash((1,None))%2; 'a'.__hash__()%2; id(A)%3; id(A)<id(E)""".replace(
        "\n    ", "; "
    ).split("; ")
    + ["len(repr(a))"] * (RELEASE < (2, 16)),  # later, Dynamo leaves the address out
)
def test_what_rests_on_a_hash_or_an_address_is_not_stored(tmp_path, expression):
    if not re.search("order of a set|hash|address", refusals(tmp_path, expression)):
        with pytest.raises(torch._dynamo.exc.Unsupported):  # it is left to Python
            refusals(tmp_path / "whole", expression, fullgraph=True)


@pytest.mark.parametrize(
    "expression",
    """'a' in S; None in F; E.A in ENUMS; A in KINDS; sorted(S); len(S&F); S==F; bool(S); max(S); {'a'}<=S
    S.isdisjoint('a'); sorted(S|{'d'}); sorted(set('abc')); {'a','b'}; [*{1,2,3}]; hash(3); id(A)==id(E)
    id(A) in {id(A):1}; {E.A:1}[E.A]; len({'a':1}.keys()-S); 1 if S else 2
    (lambda s: [n for n in 'ab' if n in s])(set('ab'))""".replace("\n    ", "; ").split("; "),
)
def test_a_set_in_any_order_costs_no_frame(tmp_path, expression):
    assert refusals(tmp_path, expression) == ""


def test_each_trace_in_a_process_is_watched_as_the_first_is(tmp_path):
    text = "import sys\nm = sys.modules[__name__]\ndef call(x): return x + ('a' in dir(m))"
    for folder, role, more in ((1, Role.BUILD, {}), (2, Role.BUILD, {}), (2, Role.NODE, {"a": 1})):
        with imported(program=text) as program, serving(Store.open([], tmp_path / str(folder)), role) as seen:
            vars(program).update(more)
            assert torch.compile(program.call, backend=seen.backend, options=LITE)(torch.zeros(1)) == len(
                more
            )


def test_a_default_argument_is_not_taken_for_an_object_that_the_trace_made(tmp_path):
    text = """
import enum
class Choice: name = "A"
CHOICE = Choice()
class E(enum.Enum):
    A = 1
    def __str__(self, choice=CHOICE): return choice.name
def call(x): return x + len(f"{E.A}")
"""
    for role, name in ((Role.BUILD, None), (Role.NODE, "AB")):
        with imported(program=text) as program, serving(Store.open([], tmp_path), role) as seen:
            vars(program.CHOICE).update({"name": name} if name else {})
            result = torch.compile(program.call, backend=seen.backend, options=LITE)(torch.zeros(1))
    assert result == 2


def test_a_cached_answer_of_python_that_dynamo_runs_is_not_stored(tmp_path):
    is_run = RELEASE >= (2, 12)  # before, Dynamo breaks the graph there
    assert ("from the cache of program.Cached" in refusals(tmp_path, "Cached(2) is Cached.A")) == is_run
