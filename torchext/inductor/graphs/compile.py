"""`compile_graph`: Inductor, with the store in place of AOTAutograd's cache directory.

Torch decides whether a graph can be cached, gathers what it depends on and rebuilds the callable.
While one graph compiles, the hashing, the look-up and the saving between those steps are ours.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchext import needs
from torchext.compiler.identity import triton_build
from torchext.errors import StrictMiss
from torchext.inductor.graphs import survey
from torchext.inductor.graphs.cache import Found, GraphCache
from torchext.inductor.graphs.donation import allow_retain_graph
from torchext.inductor.graphs.entry import Unstorable
from torchext.inductor.graphs.key import GraphKey, make_key, without_place, without_tensor_types
from torchext.inductor.graphs.layouts import Questions
from torchext.inductor.graphs.misses import Miss, is_fault_of_gpu
from torchext.inductor.internals import is_available, private
from torchext.patching import Patches
from torchext.runtime.stats import count_hit, count_miss, warn_once

_UNSTORABLE = "cannot be stored"
_FUNCTORCH = {
    "enable_autograd_cache": True,
    "bundled_autograd_cache": True,  # an entry holds Inductor's output, not its key in another cache
    "autograd_cache_allow_custom_autograd_functions": True,  # Dynamo puts both their halves in the graph
    "force_non_lazy_backward_lowering": True,
}
_INDUCTOR = {
    "fx_graph_cache": True,  # torch caches nothing without it; it is not used for a bundled entry
    "bundle_triton_into_fx_graph_cache": False,
}


def compile_graph(
    gm: Any,
    example_inputs: Sequence[Any],
    cache: GraphCache,
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    record: bool = True,
    on_miss: Callable[[], None] = lambda: None,
) -> Any:
    """Dynamo's graph as a callable: from the store, or compiled by Inductor and recorded there.

    `mode`, `options` and `name` are torch.compile's. `on_miss` is called before a compile changes `gm`.
    """
    inductor = stock_inductor(mode, options, name)
    if not is_available(needs.GRAPHS, cache.strict or cache.profile is not None):
        on_miss()
        return inductor(gm, example_inputs)
    compilation = _Compilation(
        gm, example_inputs, cache if record else replace(cache, keep=lambda: False), on_miss
    )
    with ExitStack() as stack:
        compilation.attach(stack)
        try:
            return compilation.run(inductor.config, name)
        except Exception as error:
            # Inductor compiles a backward when it is called, so a program that never does must run.
            if not compilation.in_backward:
                raise
            compilation.refuse(f"its backward does not compile: {str(error).strip().splitlines()[0]}")
    return inductor(gm, example_inputs)


def stock_inductor(mode: str | None, options: Mapping[str, Any] | None, name: str | None = None) -> Any:
    """The backend that `torch.compile` makes of these arguments by default."""
    if not is_available(needs.DEFAULT_BACKEND):
        return _PlainInductor({**torch._inductor.list_mode_options(mode or "default"), **(options or {})})
    return torch._TorchCompileInductorWrapper(mode, dict(options or {}), None, *([name] if name else []))


@dataclass
class _PlainInductor:
    config: dict[str, Any]

    def __call__(self, gm: Any, example_inputs: Sequence[Any]) -> Any:
        return torch._inductor.compile(gm, example_inputs, self.config)

    def reset(self) -> None:
        pass


class _Compilation:
    def __init__(
        self, gm: Any, example_inputs: Sequence[Any], cache: GraphCache, on_miss: Callable[[], None]
    ) -> None:
        self.in_backward = False
        self._gm, self._inputs, self._cache, self._on_miss = gm, example_inputs, cache, on_miss
        self._name = survey.graph_name()
        indices = survey.gpu_indices(gm, example_inputs)
        self._index = indices[0] if len(indices) == 1 else None  # several devices stay in the key
        self._profiles = cache.profiles(indices)
        self._kind = f"graphs/{self._profiles[0].target}"
        self._key: GraphKey | None = None
        self._miss: Miss | None = None
        self._fault: Exception | None = None  # torch takes any error in its cache for a miss
        self._counted = self._saved = False
        self._questions = Questions()
        self._aot_config: Any = None
        self._stock: dict[str, Any] = {}  # the user's values of the settings that are changed here
        self._stands_aside = False
        self._until_looked_up = Patches()  # a compile inside this one must meet torch's own cache

    def attach(self, stack: ExitStack) -> None:
        module = private("_functorch._aot_autograd.autograd_cache")
        self._torch_cache, self._check_node = module.AOTAutogradCache, module.check_node_safe
        for config, values in (("_functorch.config", _FUNCTORCH), ("_inductor.config", _INDUCTOR)):
            self._stock |= {setting: getattr(private(config), setting) for setting in values}
        with Patches() as patches, Patches() as early:
            early.wrap(module, "autograd_cache_key", self._keying)
            early.wrap(module, "AOTAutogradCachePickler", self._hashing)
            early.wrap(self._torch_cache, "_lookup", lambda _: staticmethod(self._look_up))
            # A hit has no use for the pool of compile processes, which takes seconds of every core to start.
            self._async_compile = private("_inductor.async_compile").AsyncCompile
            early.set(self._async_compile, "wakeup", staticmethod(lambda: None))
            # Nor for torch's digest of Triton, which reads all of libtriton: the key has a quicker one.
            early.set(private("_inductor.codecache").CacheBase, "get_system", staticmethod(dict))
            patches.wrap(self._torch_cache, "save", self._saving)
            patches.wrap(private("_inductor.fx_passes.pad_mm"), "_should_pad", _without_timings)
            stack.enter_context(patches.keep())
            self._until_looked_up = stack.enter_context(early.keep())
        stack.enter_context(private("_functorch.config").patch(_FUNCTORCH))

    def run(self, config: Mapping[str, Any], name: str | None) -> Any:
        self._stock |= {name: config[name] for name in _INDUCTOR if name in config}
        if torch.compiler.config.force_disable_caches or config.get("force_disable_caches"):
            self._stand_aside(Miss(_UNSTORABLE, "force_disable_caches is set"))
        compiled = private("_inductor.compile_fx").compile_fx(
            self._gm,
            self._inputs,
            inner_compile=self._inductor,
            config_patches={**config, **_INDUCTOR},
            **({"compile_region_name": name} if name else {}),
        )
        if self._counted and not self._saved:
            assert self._miss is not None
            self.refuse(
                self._miss.detail if self._miss.reason == _UNSTORABLE else "torch made no entry for it"
            )
        return compiled

    def refuse(self, why: str) -> None:
        self._cache.refused.append(f"the graph of {self._name} {_UNSTORABLE}: {why}")

    def _keying(self, original: Any) -> Any:
        def autograd_cache_key(mod: Any, example_inputs: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            self._aot_config = config
            try:
                if torch._dynamo.config.caching_precompile:
                    raise Unstorable("caching_precompile keeps graphs in Dynamo's own cache")
                gm = getattr(mod, "gm", mod)
                self._input_names = [_source(node) for node in gm.graph.find_nodes(op="placeholder")]
                if "autograd_function_apply" in survey.operations(gm):
                    for node in survey.all_nodes(gm):  # torch looks at the outermost graph only
                        self._check_node(node)
                with without_tensor_types(gm):
                    return original(mod, example_inputs, config, *args, **kwargs)
            except Exception as error:
                self._stand_aside(Miss(_UNSTORABLE, _why_uncacheable(error)))
                raise

        return autograd_cache_key

    def _hashing(self, stock: Any) -> Any:
        def persistent_id(_: Any, value: Any) -> str | None:
            return without_place(value, self._index)

        def get_hash(pickler: Any, details: Any) -> str:
            if self._key is not None:  # torch's debug log hashes each part again
                return str(stock.get_hash(pickler, details))
            self._key = make_key(details, pickler.dumps, self._profiles, self._input_names)
            return self._key.digest

        return type("Pickler", (stock,), {"persistent_id": persistent_id, "get_hash": get_hash})

    def _look_up(self, key: str, local: bool, remote: bool, args: Any, *_: Any, **__: Any) -> Any:
        assert self._key is not None
        # Guards are tried on plain numbers, so that one that fails leaves no trace in Dynamo's own.
        sizes = [size.node.hint for size in self._torch_cache._filter_backed_symints(args)]
        try:
            found = self._cache.find(
                self._kind,
                self._key,
                self._profiles,
                self._index,
                lambda guards: self._torch_cache.evaluate_guards(guards, sizes),
            )
        except Exception as error:
            self._fault = error if is_fault_of_gpu(error) else None
            raise
        if isinstance(found, Miss):
            self._missed(found)
            return None
        self._until_looked_up.undo()
        load = found.result.wrap_post_compile
        found.result.wrap_post_compile = lambda *a, **k: self._load(found, lambda: load(*a, **k))
        return found.result, b""

    def _load(self, found: Found, load: Callable[[], Any]) -> Any:
        del found.result.wrap_post_compile
        try:
            # Serving a kernel here is quicker than sending it to a compile process and back.
            with private("_inductor.config").patch(compile_threads=1), Patches() as patches:
                # During a load, that digest only salts the key of Inductor's remote cache of winners.
                patches.set(private("utils._triton"), "triton_hash_with_backend", triton_build)
                compiled = load()
        except Exception as error:
            self._fault = error if is_fault_of_gpu(error) else None
            self._stand_aside(Miss("damaged", f"its entry does not load: {type(error).__name__}: {error}"))
            raise
        allow_retain_graph(found.result)
        self._cache.recorded.append((self._kind, found.name))
        count_hit("graph", self._name)
        return compiled

    def _missed(self, miss: Miss) -> None:
        self._miss = miss
        self._until_looked_up.undo()
        if not self._cache.strict:
            self._on_miss()
            self._questions.add_attention(self._gm)
            if self._index is not None:
                self._async_compile.wakeup()

    def _stand_aside(self, miss: Miss) -> None:
        """Nothing will be stored, so a node goes on as stock Inductor does: lazy backward, its own cache."""
        self._missed(miss)
        if self._cache.profile is not None:
            return
        self._stands_aside = True
        for name in _FUNCTORCH:
            setattr(private("_functorch.config"), name, self._stock[name])
        if self._aot_config is not None:
            lazy = "force_non_lazy_backward_lowering"
            object.__setattr__(self._aot_config, lazy, self._stock[lazy])

    def _inductor(self, *args: Any, **kwargs: Any) -> Any:
        if self._fault is not None:
            raise self._fault
        # Not at the look-up: AOTAutograd may still send Dynamo back to make another graph, which can hit.
        if not self._counted:
            self._count_miss()
        compile_fx_inner = private("_inductor.compile_fx").compile_fx_inner
        if self._stands_aside:
            with private("_inductor.config").patch({name: self._stock[name] for name in _INDUCTOR}):
                return compile_fx_inner(*args, **kwargs)
        self.in_backward = bool(kwargs.get("is_backward"))
        with self._questions.overhear():
            compiled = compile_fx_inner(*args, **kwargs)
        self.in_backward = False
        return compiled

    def _count_miss(self) -> None:
        self._counted = True
        if self._miss is None:
            self._until_looked_up.undo()
            self._miss = Miss(_UNSTORABLE, "torch did not get as far as looking it up")
        reason, detail = self._miss
        count_miss("graph", self._name, reason, detail)
        if self._cache.strict:
            raise StrictMiss(
                f"the graph of {self._name} would have to be compiled for {self._profiles[0].name}",
                evidence=[f"{reason}: {detail}"],
                hint="compile this function with Inductor's own backend, whose kernels are still served"
                if reason == _UNSTORABLE
                else "build the pack with the same model, inputs and options, or record a run without strict",
            )

    def _saving(self, original: Any) -> Any:
        def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
            if self._key is None or not key.endswith(self._key.digest):
                original(key, entry, *args, **kwargs)
                return
            self._saved = True
            try:
                self._cache.record(self._kind, self._key, entry, self._questions, self._index)
            except Unstorable as error:
                self.refuse(str(error))
            except Exception as error:  # an entry of a kind that a later torch makes
                if self._cache.profile is not None:
                    raise
                warn_once(f"graphs are not stored: {type(error).__name__}: {error}")
            allow_retain_graph(entry)

        return staticmethod(save)


def _without_timings(should_pad: Any) -> Any:
    """Padding a matrix product renames the kernels after it, so a node must decide as the build did."""
    return lambda *args, **kwargs: torch._inductor.config.force_shape_pad and should_pad(*args, **kwargs)


def _source(placeholder: Any) -> str:
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", placeholder.name)
    return str(name() if callable(name) else name)


def _why_uncacheable(error: Exception) -> str:
    if "fakify_first_call" in str(error):
        return "DDP split it; set torch._dynamo.config.optimize_ddp to False to keep it whole"
    return " ".join(str(error).split()) or type(error).__name__
