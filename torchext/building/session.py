"""A whole build: recipes come in, workers build their slices, and a pack comes out."""

import functools
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchext.building.ray_pool import RayPool
from torchext.building.report import BuildReport, KernelReport, RunReport, SliceReport
from torchext.bundle import Bundle
from torchext.compiler import ensuring
from torchext.compiler.codegen import Codegen, choose_codegen
from torchext.compiler.driver_helper import ensure_helper
from torchext.compiler.foreign_ir import ForeignIr
from torchext.compiler.from_ir import build_from_ir
from torchext.compiler.pool import LocalPool
from torchext.compiler.recipe import Recipe
from torchext.errors import BuildError, BundleError, TorchextError
from torchext.processes import job_count, keep_tools_loaded
from torchext.processes.supervision import Raised
from torchext.progress import Progress
from torchext.store import Pack, Store, write_pack
from torchext.store.entry import FRAMES, GRAPHS, HELPERS, KERNELS, MODULES, RECIPES, form_of
from torchext.store.provenance import Contribution, listing, unfinished
from torchext.store.writing import merge_packs
from torchext.targets import Profile, targets_of
from torchext.targets.installed import local_software, triton_root

_LLVM_REFUSAL = re.compile(r"LLVM ERROR: (?!out of memory|IO failure)")


@dataclass
class _Kernel:
    name: str
    has_recipe: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)
    built: set[str] = field(default_factory=set)
    slices: dict[str, tuple[int, str]] = field(default_factory=dict)  # size and producer
    rejections: dict[str, str] = field(default_factory=dict)

    def report(self, key: str) -> KernelReport:
        slices = {
            target: SliceReport(*self.slices[target], target in self.built) for target in sorted(self.slices)
        }
        return KernelReport(self.name, key, slices, self.rejections)


class BuildSession:
    """`shard` is (I, N): this session builds the I-th of N parts, counted from 0, of what is submitted."""

    def __init__(
        self,
        store: Store,
        codegen: Codegen | str | None = None,
        jobs: int | None = None,
        ray: str | None = None,
        shard: tuple[int, int] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.jobs = job_count(jobs)
        triton_root()  # without Triton, say so before any work
        self._started = time.monotonic()
        self.store = store
        self.codegen = codegen if isinstance(codegen, Codegen) else choose_codegen(codegen)
        self.progress = progress or Progress()
        self.source: Contribution | None = None  # that is being built
        self.runs: list[RunReport] = []
        self.log: Path | None = None
        self.traced: set[str] = set()
        self.untimed: set[str] = set()
        self._shard = shard
        self._pool = RayPool(ray, jobs) if ray else LocalPool(self.jobs)
        self._tools = ExitStack()
        self._threads = ThreadPoolExecutor(
            self._pool.count, "torchext-build", keep_tools_loaded, (self._tools,)
        )
        self._lock = threading.RLock()
        self._pending: list[Future[None]] = []
        self._kernels: dict[str, _Kernel] = {}
        self._included: set[tuple[str, str]] = set()
        self._notes: set[str] = set()
        self._failures: list[tuple[str, str, TorchextError]] = []
        self._left_out: set[tuple[str, str]] = set()
        self._contributions: list[Contribution] = []
        self._wants_helper = False
        self._done = self._total = 0

    def __enter__(self) -> "BuildSession":
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        self._threads.shutdown()
        self._tools.close()

    def submit(
        self, recipe: Recipe, targets: Iterable[str], *, built: bool = False, recorded: bool = False
    ) -> None:
        """Queue the slices that were not asked for before. Any thread may call this.

        `built` says that another process of this build has just put them in the store. `recorded` says that
        another GPU asked for the kernel, so that a target on which Triton cannot compile it is left out.
        """
        if self._shard and int(recipe.key[-8:], 16) % self._shard[1] != self._shard[0]:
            return
        with self._lock:
            kernel = self._kernels.setdefault(
                recipe.key, _Kernel(recipe.name, options=recipe.identity.options)
            )
            wanted = set(targets)
            kernel.built.update(wanted if built else ())
            if new := sorted(wanted - kernel.asked):
                kernel.asked.update(new)
                self._total += len(new)
                self._pending.append(self._threads.submit(self._build, recipe, new, recorded))

    def add_llvm_ir(self, source: ForeignIr, profiles: Sequence[Profile]) -> None:
        key, result = build_from_ir(source, targets_of(profiles), self.store, self.codegen)
        with self._lock:
            self._kernels[key] = _Kernel(source.symbol, has_recipe=False)
            self._take(key, result)
        for profile in profiles:
            self.credit(profile, [key])

    def include(self, kind: str, key: str) -> None:
        """Put an entry of the store in the pack as it is."""
        with self._lock:
            self._included.add((kind, key))

    def credit(
        self, profile: Profile, kernels: Iterable[str], graphs: Iterable[str] = (), **more: Any
    ) -> None:
        """For the pack's record of this build: the keys that the source gave `profile`, in all shards."""
        if self.source:
            keys = {"graphs": listing(graphs), "kernels": listing(kernels), **more}
            shards = unfinished([self._shard] if self._shard else [])
            self._contributions.append(replace(self.source, profile=profile.identity, shards=shards, **keys))

    def include_helper(self) -> None:
        """Start on Triton's C helper now, while there may be an idle core. `finish` does it otherwise."""
        with self._lock:
            if not self._wants_helper:
                self._wants_helper = True
                self._pending.append(self._threads.submit(self._build_helper))

    def note(self, text: str) -> None:
        with self._lock:
            self._notes.add(text)

    def wait(self) -> None:
        """Until every submitted slice is in the store. BuildError if one cannot be."""
        while self._pending:
            self._pending.pop().result()
        if self._failures:
            raise ensuring.build_error(sorted(self._failures, key=lambda failure: failure[:2]))

    def finish(
        self,
        output: str | os.PathLike[str] | None,
        profiles: Sequence[Profile],
        base: Pack | None = None,
    ) -> BuildReport:
        """Wait, then write the pack `output` or add to it. It also gets all that `base` holds."""
        if output is not None and any(kernel.has_recipe for kernel in self._kernels.values()):
            self.include_helper()
        self.wait()
        if output is not None:
            write_pack(
                output,
                self._entries(),
                software=local_software(),
                profiles=profiles,
                extend=True,
                shard=self._shard,
                lacking=self._left_out,
                contributions=self._contributions,
                fuse=self.codegen.fuse,
            )
            if base and not os.path.samefile(base.path, os.path.expanduser(output)):
                merge_packs([base.path, output], output, fuse=self.codegen.fuse)
        kernels = [kernel.report(key) for key, kernel in self._kernels.items()]
        return BuildReport(
            profiles=tuple(profile.name for profile in profiles),
            targets=targets_of(profiles),
            codegen=self.codegen.producer,
            kernels=tuple(sorted(kernels, key=lambda kernel: (kernel.name, kernel.key))),
            graphs=sum(form_of(kind) == GRAPHS for kind, _ in self._included),
            notes=tuple(sorted(self._notes)),
            output=None if output is None else Path(output),
            cache=self.store.cache.path,
            seconds=time.monotonic() - self._started,
            runs=tuple(self.runs),
            log=self.log,
            frames=sum(form_of(kind) == FRAMES for kind, _ in self._included),
            modules=sum(form_of(kind) == MODULES for kind, _ in self._included),
            traced=tuple(sorted(self.traced)),
            untimed=tuple(sorted(self.untimed)),
        )

    def _build(self, recipe: Recipe, targets: list[str], recorded: bool) -> None:
        builder = functools.partial(self._pool.call, ensuring.build_here)
        result = ensuring.ensure(recipe, targets, self.store, self.codegen, builder)
        refusals = self._refusals(recipe.key, result.failed) if recorded and result.failed else {}
        if refusals:  # kept, as the front end's are, so that a node's miss has its true reason
            refused = Bundle(recipe.name, recipe.signature, (), refusals)
            ensuring.add_to_cache(recipe.key, refused, self.store, self.codegen)
            result = replace(result, bundle=result.bundle.merge(refused))
        with self._lock:
            self._take(recipe.key, result)
            for target, error in result.failed.items():
                if not recipe.covers(target):
                    self._left_out.add((recipe.key, target))
                    self.note(f"{recipe.name} is left out for {target}, so record it there: {recipe.limit}")
                elif target not in refusals:
                    self._failures.append((recipe.name, target, error))
            self._done += len(targets)
            self.progress.update("slices", self._done, self._total)

    def _refusals(self, key: str, failed: Mapping[str, TorchextError]) -> dict[str, dict[str, str]]:
        """Where Triton cannot compile the kernel, and neither generator ever has."""
        held = ensuring.look_up(key, failed, self.store, Codegen("auto", None))
        return {
            target: {"type": "RuntimeError", "message": "\n".join([error.message, *error.evidence[:1]])}
            for target, error in failed.items()
            if _is_refusal(error) and not (held and target in held.targets)
        }

    def _take(self, key: str, result: ensuring.KernelResult) -> None:
        kernel = self._kernels[key]
        kernel.built.update(result.built)
        kernel.rejections.update({target: why["message"] for target, why in result.bundle.rejections.items()})
        for each in result.bundle.slices:
            kernel.slices[each.target] = (len(each.code), each.producer)
            if note := each.metadata.get("note"):
                self.note(f"{kernel.name} for {each.target} is by {each.producer}: {note}")
        for target, why in result.bundle.rejections.items():
            cause = why["message"].strip().rpartition("\n")[2]
            self.note(f"a config of {kernel.name} is left out for {target}, where Triton refuses it: {cause}")

    def _build_helper(self) -> None:
        try:
            self.include(HELPERS, ensure_helper(self.store))
        except (BuildError, OSError) as error:
            self.note(f"each node will need a C compiler, for Triton's helper: {error}")

    def _entries(self) -> Iterator[tuple[str, str, bytes]]:
        for kind, key in sorted(self._included):
            yield kind, key, self._stored(kind, key)
        for key, kernel in self._kernels.items():
            if targets := {*kernel.slices, *kernel.rejections}:
                bundle = ensuring.look_up(key, targets, self.store, self.codegen, kernel.options)
                if bundle is None or set(bundle.answered) != targets:
                    raise self._lost(kernel.name)
                yield KERNELS, key, self._fused(key, bundle)
                if kernel.has_recipe:
                    yield RECIPES, key, self._stored(RECIPES, key)

    def _fused(self, key: str, bundle: Bundle) -> bytes:
        """As it is stored, unless that has other slices too."""
        with suppress(BundleError):
            if Bundle.from_bytes(stored := self._stored(KERNELS, key)) == bundle:
                return stored
        return self.codegen.fuse(bundle)

    def _stored(self, kind: str, key: str) -> bytes:
        if (data := self.store.get(kind, key)) is None:
            raise self._lost(f"{kind}/{key}")
        return data

    def _lost(self, name: str) -> BuildError:
        return BuildError(
            f"{name} was built, but the cache at {self.store.cache.path} does not have it",
            hint="check that it has room and that nothing clears it, and build again",
        )


def _is_refusal(error: TorchextError) -> bool:
    """By Triton's passes or by its LLVM, unlike a failure of clang, a worker or the disk."""
    is_by_a_pass = isinstance(error.__cause__, Raised) and error.__cause__.kind == "RuntimeError"
    return is_by_a_pass or any(map(_LLVM_REFUSAL.search, error.evidence))
