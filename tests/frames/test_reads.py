"""Many ways to read one value, some of which Dynamo does not guard. A frame hits until the value changes."""

import os
import re
from contextlib import suppress
from unittest import mock

import pytest
import torch

from support.frames import LITE, imported, is_close, needs_frames, serving
from torchext import StrictMiss
from torchext.inductor.role import Role
from torchext.store import Store

pytestmark = [needs_frames, pytest.mark.long]
IMPORTS = """
import collections.abc, dataclasses, enum, inspect, operator, os, re, threading, types, typing, weakref
import numpy as np, torch
from torch import nn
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
"""


@pytest.mark.parametrize("case", re.split(r"\n(?! )", CASES.strip()))
def test_a_change_misses_or_gives_eagers_result(tmp_path, case):
    setup, expression, change = re.split(r" \|\s+", case.replace("\\n", "\n"))
    store = Store.open([], tmp_path)

    def run(change="", backend=None):
        text = f"{IMPORTS}{setup}\ndef call(x): return x + ({expression})"
        with mock.patch.dict(os.environ), imported(program=text) as program:
            exec(change, vars(program))
            call = torch.compile(program.call, backend=backend, options=LITE) if backend else program.call
            return call(torch.ones(1))

    with serving(store, Role.BUILD) as seen:
        run(backend=seen.backend)
    with serving(store, Role.NODE, traces=False) as seen:
        torch.testing.assert_close(before := run(backend=seen.backend), run())
    expected = run(change)
    assert not is_close(expected, before), "the change must matter"
    with serving(store, Role.NODE, traces=False) as seen, suppress(StrictMiss):
        torch.testing.assert_close(run(change, seen.backend), expected)
