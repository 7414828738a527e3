"""A graph at AOTAutograd's door, with the three things that a look-up can do with it.

Torch interleaves its own cache with its compile: it makes a key, asks for an entry, and loads or compiles.
So each of `describe`, `load` and `compile` enters it anew, with that cache replaced, and stops when done.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch

from torchext.graphs import inspection
from torchext.graphs.entry import Unstorable
from torchext.graphs.key import pickler_class
from torchext.inductor import imports
from torchext.inductor.donation import allow_retain_graph
from torchext.needs import private
from torchext.patching import Patches, lacking
from torchext.targets.installed import triton_identity

T = TypeVar("T")
# Takes the forward or the backward that AOTAutograd has made, whether it is the latter, and its compile.
OnHalf = Callable[[Any, bool, Callable[[], Any]], Any]

_KEY = "torchext"
_SOURCES = "_param_name_to_source"  # Dynamo's graphs have it, and their copies do not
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


class TraceAgain(BaseException):
    """Sends Dynamo back. It is no `Exception`, which Inductor would take for its own failure."""


class _Stop(BaseException):
    """Carries a result or an error past torch, which takes any `Exception` of its cache for a miss."""


def hand_over(
    gm: Any,
    inputs: Sequence[Any],
    config: Mapping[str, Any],
    name: str | None,
    look_up: Callable[["Whole"], Any],
) -> Any:
    """Inductor's `compile_fx`, with `look_up` in AOTAutograd's place."""
    users = {each: config.get(each, getattr(torch._inductor.config, each)) for each in _INDUCTOR}
    graph: Whole | None = None

    def intercepting(original: Any) -> Any:
        def aot_module_simplified(mod: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal graph
            early.undo()  # a compile inside this one must meet torch's own
            if passes := kwargs.get("pre_grad_passes"):
                kwargs["pre_grad_passes"] = _once(passes)

            def enter() -> Any:
                if getattr(mod, _SOURCES, ()) is None:  # as making a key leaves it, where there was none
                    delattr(mod, _SOURCES)
                return original(mod, *args, **kwargs)

            return look_up(graph := Whole(enter, users))

        return aot_module_simplified

    def inner_compile(*args: Any, **kwargs: Any) -> Any:
        if graph is None:
            raise lacking("Inductor did not go through aot_module_simplified")
        return graph.compile_half(*args, **kwargs)

    try:
        with Patches() as early:
            early.wrap(private("_dynamo.backends.common"), "aot_module_simplified", intercepting)
            # A hit has no use for the pool of compile processes, which takes seconds of every core to start.
            early.set(private("_inductor.async_compile").AsyncCompile, "wakeup", staticmethod(lambda: None))
            return private("_inductor.compile_fx").compile_fx(
                gm,
                inputs,
                inner_compile=inner_compile,
                config_patches={**config, **_INDUCTOR},
                **({"compile_region_name": name} if name else {}),
            )
    except TraceAgain:  # the one exception with which a backend can do that
        raise private("_dynamo.exc").TensorifyScalarRestartAnalysis from None


class Whole:
    def __init__(self, enter: Callable[[], Any], users: Mapping[str, Any]) -> None:
        self._enter, self._users = enter, users
        self._module = private("_functorch._aot_autograd.autograd_cache")
        self._on_half: OnHalf = _too_far
        self._inner_settings: Mapping[str, Any] = {}

    def describe(self, index: int | None, make_key: Callable[[Any, Any], T]) -> T:
        """`make_key` of torch's account of it, and of a pickler that leaves out device `index`.

        Any error but `Unstorable` leaves hope for its lowered halves.
        """
        if torch.compiler.config.force_disable_caches or torch._inductor.config.force_disable_caches:
            raise Unstorable("force_disable_caches is set")
        if torch._dynamo.config.caching_precompile:
            raise Unstorable("caching_precompile keeps graphs in Dynamo's own cache")
        if torch._inductor.config.freezing:
            raise Unstorable("freezing makes constants of its weights")

        def get_hash(pickler: Any, details: Any) -> NoReturn:
            raise _Stop(make_key(details, pickler))

        def checking(original: Any) -> Any:
            def autograd_cache_key(mod: Any, *args: Any, **kwargs: Any) -> NoReturn:
                with _past_torch():
                    for node in inspection.all_nodes(getattr(mod, "gm", mod)):  # torch skips the subgraphs
                        self._module.check_node_safe(node)
                    original(mod, *args, **kwargs)
                _too_far()

            return autograd_cache_key

        with Patches() as patches:
            pickler = pickler_class(self._module.AOTAutogradCachePickler, index)
            patches.set(
                self._module, "AOTAutogradCachePickler", type("Pickler", (pickler,), {"get_hash": get_hash})
            )
            patches.wrap(self._module, "autograd_cache_key", checking)
            # Torch's digest of Triton reads all of libtriton. The key has a quicker one.
            patches.set(private("_inductor.codecache").CacheBase, "get_system", staticmethod(dict))
            return self._run(_FUNCTORCH)  # type: ignore[no-any-return]

    def load(self, result: Any) -> Any:
        """The function of a stored `result`."""

        def load(*args: Any, **kwargs: Any) -> Any:
            del result.wrap_post_compile
            with _past_torch(), loading():
                return result.wrap_post_compile(*args, **kwargs)

        result.wrap_post_compile = load
        with self._cache_holding((result, b"")):
            compiled = self._run(_FUNCTORCH)
        allow_retain_graph(result)
        return compiled

    def compile(self, on_half: OnHalf) -> tuple[Any, Any]:
        """Its function, with the backward compiled too, and the result to store if torch has made one."""
        results = [None]

        def saving(original: Any) -> Any:
            def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
                if key == _KEY:
                    results.append(entry)
                else:
                    original(key, entry, *args, **kwargs)

            return staticmethod(save)

        self._on_half = on_half
        with self._cache_holding(None), Patches() as patches:
            patches.wrap(self._module.AOTAutogradCache, "save", saving)
            return self._run(_FUNCTORCH), results[-1]

    def compile_as_usual(self, on_half: OnHalf) -> Any:
        """With the user's settings: Inductor has its own cache, and the backward waits until it is called."""

        def no_key(*_: Any, **__: Any) -> NoReturn:
            patches.undo()
            raise self._module.BypassAOTAutogradCache("torchext looks it up")

        def half(*args: Any) -> Any:
            patches.undo()  # where torch's cache is off
            return on_half(*args)

        self._on_half, self._inner_settings = half, self._users
        with Patches() as patches:
            patches.set(self._module, "autograd_cache_key", no_key)
            return self._run({})

    def compile_half(self, gm: Any, *args: Any, **kwargs: Any) -> Any:
        compile_it = partial(private("_inductor.compile_fx").compile_fx_inner, gm, *args, **kwargs)
        with torch._inductor.config.patch(self._inner_settings):
            return self._on_half(gm, bool(kwargs.get("is_backward")), compile_it)

    @contextmanager
    def _cache_holding(self, found: Any) -> Iterator[None]:
        def look_up(*_: Any, **__: Any) -> Any:
            patches.undo()
            return found

        with Patches() as patches:
            patches.set(self._module, "autograd_cache_key", lambda *_, **__: (_KEY, []))
            patches.set(self._module.AOTAutogradCache, "_lookup", staticmethod(look_up))
            yield

    def _run(self, settings: Mapping[str, Any]) -> Any:
        try:
            with private("_functorch.config").patch(settings):
                return self._enter()
        except _Stop as stop:
            (outcome,) = stop.args
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def start_compile_processes() -> None:
    private("_inductor.async_compile").AsyncCompile.wakeup()


def _once(passes: Callable[..., Any]) -> Callable[..., Any]:
    """They change the graph in place."""
    results = list[Any]()

    def run(*args: Any) -> Any:
        if not results:
            results.append(passes(*args))
        return results[0]

    return run


@contextmanager
def _past_torch() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Stop(error) from None


def _too_far(*_: Any) -> NoReturn:
    raise _Stop(Unstorable("torch did not get as far as looking it up"))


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
