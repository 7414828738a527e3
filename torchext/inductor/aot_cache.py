"""Inductor, with our stages in place of AOTAutograd's cache directory, for one graph.

Torch decides whether a graph can be cached, gathers what it depends on and rebuilds the callable. It calls
the stages between those steps, and takes any error of theirs for a miss.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchext.graphs import inspection
from torchext.graphs.entry import Unstorable
from torchext.graphs.key import pickler_class
from torchext.inductor import imports
from torchext.inductor.donation import allow_retain_graph
from torchext.needs import private
from torchext.patching import Patches
from torchext.targets.installed import triton_identity

_LAZY = "force_non_lazy_backward_lowering"
_FUNCTORCH = {
    "enable_autograd_cache": True,
    "bundled_autograd_cache": True,  # an entry holds Inductor's output, not its key in another cache
    "autograd_cache_allow_custom_autograd_functions": True,  # Dynamo puts both their halves in the graph
    _LAZY: True,
}
_INDUCTOR = {
    "fx_graph_cache": True,  # torch caches nothing without it; it is not used for a bundled entry
    "bundle_triton_into_fx_graph_cache": False,
}


@dataclass(frozen=True)
class Stages:
    make_key: Callable[[Any, Any], str]  # of torch's details and its pickler
    no_key: Callable[[Exception], None]  # `Unstorable` rules out a lowered graph too
    look_up: Callable[[], Any]
    load: Callable[[Callable[[], Any], Any], Any]
    compile: Callable[
        [Callable[[], Any], Any, bool], Any
    ]  # takes AOTAutograd's forward graph, or its backward
    save: Callable[[Any], None]


class AotCache:
    def __init__(self, stages: Stages, index: int | None) -> None:
        self._stages, self._index = stages, index
        self._module = private("_functorch._aot_autograd.autograd_cache")
        self._functorch, self._inductor = private("_functorch.config"), private("_inductor.config")
        self._until_looked_up = Patches()  # a compile inside this one must meet torch's own cache
        self._users = {name: getattr(self._functorch, name) for name in _FUNCTORCH}
        self._users_inductor = {name: getattr(self._inductor, name) for name in _INDUCTOR}
        self._inner_settings: Mapping[str, Any] = {}
        self._gm: Any = None
        self._aot_config: Any = None
        self._key: str | None = None

    def run(self, gm: Any, inputs: Sequence[Any], config: Mapping[str, Any], name: str | None) -> Any:
        self._users_inductor |= {name: config[name] for name in _INDUCTOR if name in config}
        with Patches() as patches, self._until_looked_up as early, self._functorch.patch(_FUNCTORCH):
            early.wrap(self._module, "autograd_cache_key", self._keying)
            early.wrap(self._module, "AOTAutogradCachePickler", self._hashing)
            early.set(self._module.AOTAutogradCache, "_lookup", staticmethod(self._look_up))
            # A hit has no use for the pool of compile processes, which takes seconds of every core to start.
            early.set(private("_inductor.async_compile").AsyncCompile, "wakeup", staticmethod(lambda: None))
            # Nor for torch's digest of Triton, which reads all of libtriton: the key has a quicker one.
            early.set(private("_inductor.codecache").CacheBase, "get_system", staticmethod(dict))
            patches.wrap(self._module.AOTAutogradCache, "save", self._saving)
            if torch.compiler.config.force_disable_caches or config.get("force_disable_caches"):
                self._no_key(Unstorable("force_disable_caches is set"))
            return private("_inductor.compile_fx").compile_fx(
                gm,
                inputs,
                inner_compile=self._compile,
                config_patches={**config, **_INDUCTOR},
                **({"compile_region_name": name} if name else {}),
            )

    def start_compile_processes(self) -> None:
        self._until_looked_up.undo()
        private("_inductor.async_compile").AsyncCompile.wakeup()

    def restore_settings(self) -> None:
        """The rest of the compile has the user's settings: a lazy backward, and Inductor's own cache."""
        self._inner_settings = self._users_inductor
        for name, value in self._users.items():
            setattr(self._functorch, name, value)
        if self._aot_config is not None:
            object.__setattr__(self._aot_config, _LAZY, self._users[_LAZY])

    def _no_key(self, error: Exception) -> None:
        self._until_looked_up.undo()
        self._stages.no_key(error)

    def _keying(self, original: Any) -> Any:
        def autograd_cache_key(mod: Any, example_inputs: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            self._gm, self._aot_config = getattr(mod, "gm", mod), config
            try:
                if torch._dynamo.config.caching_precompile:
                    raise Unstorable("caching_precompile keeps graphs in Dynamo's own cache")
                if torch._inductor.config.freezing:
                    raise Unstorable("freezing makes constants of its weights")
                for node in inspection.all_nodes(self._gm):  # torch looks at the outermost graph only
                    self._module.check_node_safe(node)
                return original(mod, example_inputs, config, *args, **kwargs)
            except Exception as error:
                self._no_key(error)
                raise

        return autograd_cache_key

    def _hashing(self, stock: Any) -> Any:
        def get_hash(pickler: Any, details: Any) -> str:
            if self._key is not None:  # torch's debug log hashes each part again
                return str(stock.get_hash(pickler, details))
            self._key = self._stages.make_key(details, pickler)
            return self._key

        return type("Pickler", (pickler_class(stock, self._index),), {"get_hash": get_hash})

    def _look_up(self, *_: Any, **__: Any) -> Any:
        self._until_looked_up.undo()
        if (result := self._stages.look_up()) is None:
            return None
        result.wrap_post_compile = functools.partial(self._load, result)
        return result, b""

    def _load(self, result: Any, *args: Any, **kwargs: Any) -> Any:
        del result.wrap_post_compile
        with loading():
            return self._stages.load(lambda: result.wrap_post_compile(*args, **kwargs), result)

    def _compile(self, *args: Any, **kwargs: Any) -> Any:
        self._until_looked_up.undo()
        inner = functools.partial(private("_inductor.compile_fx").compile_fx_inner, *args, **kwargs)
        with self._inductor.patch(self._inner_settings):
            return self._stages.compile(inner, args[0], bool(kwargs.get("is_backward")))

    def _saving(self, original: Any) -> Any:
        def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
            if self._key is not None and key.endswith(self._key):
                self._stages.save(entry)
            else:
                original(key, entry, *args, **kwargs)

        return staticmethod(save)


@contextmanager
def loading() -> Iterator[None]:
    # Serving a kernel here is quicker than sending it to a compile process and back.
    with private("_inductor.config").patch(compile_threads=1), Patches() as patches:
        # During a load, that digest only salts the key of Inductor's remote cache of winners.
        patches.set(private("utils._triton"), "triton_hash_with_backend", triton_identity)
        yield


def load_without_graph(result: Any, config: Mapping[str, Any]) -> Callable[..., Any]:
    """The function of AOTAutograd's entry `result`, outside any trace. It takes a list."""
    result.guards_expr = None  # Dynamo's own have them
    for half in filter(None, (result.compiled_fw, result.compiled_bw)):
        imports.trim(half.result)
    mode = torch._subclasses.FakeTensorMode(shape_env=private("fx.experimental.symbolic_shapes").ShapeEnv())
    with (
        private("_inductor.config").patch(config),
        loading(),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        private("_dynamo.utils").get_metrics_context(),
        Patches() as patches,
    ):
        patches.set(private("_inductor.codecache").FxGraphCache, "cache_hit_post_compile", imports.load)
        state = {
            "cudagraphs": private("_inductor.utils").BoxedBool(torch._inductor.config.triton.cudagraphs),
            "boxed_forward_device_index": private("_inductor.cudagraph_utils").BoxedDeviceIndex(None),
        }
        run: Callable[..., Any] = result.wrap_post_compile([], result.sanitized_aot_config, state)
    allow_retain_graph(result)
    return run
