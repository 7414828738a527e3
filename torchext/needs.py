"""What a node needs of torch beyond its public names, by the feature that needs it.

A feature is checked before its code runs, so a release that lacks a name costs that feature and no other.
A name is a module, a colon and attributes, with the parameters that it must take in brackets.
"""

import pkgutil
import re
from dataclasses import dataclass

from torchext.patching import lacking, require


@dataclass(frozen=True)
class Feature:
    without: str  # what happens where it cannot be had
    names: str
    for_strict: bool = False  # without it, a strict job might compile unseen

    def check(self) -> None:
        for module, path, parameters in re.findall(r"([\w.]+):([\w.]+)(?:\((.*?)\))?", self.names):
            try:
                found = pkgutil.resolve_name(f"{module}:")
            except ImportError as error:
                raise lacking(f"{module} cannot be imported ({error})") from None
            *owners, name = path.split(".")
            for owner in owners:
                found = require(found, owner)
            require(found, name, re.findall(r"\w+", parameters))


COMPILE_PROCESSES = Feature(
    "Inductor's compile processes may work without torchext",
    """
    torch._inductor.async_compile:AsyncCompile.use_process_pool
    torch._inductor.async_compile:shutdown_compile_workers
    torch._inductor.async_compile:_pool_set
    """,
    for_strict=True,
)
WARM_RECORDING = Feature(
    "a recording may lack the kernels that are in Inductor's own cache",
    """
    torch._inductor.triton_bundler:TritonBundler.load_autotuners
    torch._inductor.codecache:PyCodeCache.modules_no_attr
    """,
)
STRICT_TEMPLATES = Feature(
    "a matrix kernel that is not prebuilt may drop out of Inductor's tuning unseen",
    """
    torch._inductor.select_algorithm:AlgorithmSelectorCache.make_precompile_fn(precompilation_timeout_seconds)
    torch._inductor.select_algorithm:AlgorithmSelectorCache.make_benchmark_fn
    torch._inductor.config:autotune_in_subproc
    """,
    for_strict=True,
)
WINNERS = Feature(
    "Inductor keeps the winners of its tuning itself, and packs do not carry them",
    """
    torch._inductor.runtime.autotune_cache:AutotuneCache.create(inductor_meta, filename, configs_hash)
    torch._inductor.runtime.autotune_cache:AutotuneCache.local_cache
    torch._inductor.runtime.triton_heuristics:CachingAutotuner(autotune_cache_info)
    torch._inductor.runtime.triton_heuristics:CachingAutotuner._dynamic_scale_rblock
    torch.compiler.config:cache_key_tag
    """,
)
AOTI_KERNELS = Feature(
    "AOTInductor bundles kernels by itself",
    """
    torch._inductor.runtime.triton_heuristics:CachingAutotuner.save_gpu_kernel(stream, launcher)
    torch._inductor.codecache:CudaKernelParamCache.get
    torch._inductor.config:aot_inductor.emit_multi_arch_kernel
    """,
)
AOTI_BUNDLES = Feature(  # apart, because this module is slow to import
    AOTI_KERNELS.without,
    "torch._inductor.rocm_multiarch_utils:"
    "compile_multiarch_bundle_from_llvm_ir(llvm_ir_path, output_bundle_path)",
)
TORCH_TARGETS = Feature("the default fleet leaves out torch's own targets", "torch._C:_cuda_getArchFlags")
DEFAULT_BACKEND = Feature(
    "Inductor is called without torch.compile's own wrapper, so a reset keeps its CUDA graphs",
    "torch:_TorchCompileInductorWrapper(mode, options, dynamic)",
)
GRAPHS = Feature(
    "graphs are compiled by Inductor and not stored",
    """
    torch._functorch._aot_autograd.autograd_cache:autograd_cache_key(example_inputs, config)
    torch._functorch._aot_autograd.autograd_cache:check_node_safe
    torch._functorch._aot_autograd.autograd_cache:AOTAutogradCachePickler.get_hash
    torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._lookup(key, args)
    torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save(key, entry)
    torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._filter_backed_symints
    torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.evaluate_guards
    torch._functorch._aot_autograd.schemas:ViewAndMutationMeta(bw_donated_idxs)
    torch._functorch.config:enable_autograd_cache
    torch._functorch.config:bundled_autograd_cache
    torch._functorch.config:autograd_cache_allow_custom_autograd_functions
    torch._functorch.config:force_non_lazy_backward_lowering
    torch._dynamo.config:caching_precompile
    torch._inductor.config:fx_graph_cache
    torch._inductor.config:bundle_triton_into_fx_graph_cache
    torch._inductor.config:compile_threads
    torch._inductor.config:force_shape_pad
    torch.compiler.config:force_disable_caches
    torch._inductor.compile_fx:compile_fx(inner_compile, config_patches)
    torch._inductor.compile_fx:compile_fx_inner
    torch._inductor.async_compile:AsyncCompile.wakeup
    torch._inductor.codecache:CacheBase.get_system
    torch._inductor.codecache:code_hash
    torch._inductor.cpu_vec_isa:pick_vec_isa
    torch._inductor.fx_passes.pad_mm:_should_pad
    torch._inductor.lowering:fallbacks
    torch._inductor.runtime.cache_dir_utils:cache_dir
    torch.utils._triton:triton_hash_with_backend
    torch.utils._python_dispatch:_disable_current_modes
    torch._subclasses:FakeTensor
    torch._subclasses:FakeTensorMode.dispatch(func, types, args, kwargs)
    torch._subclasses.fake_tensor:is_fake
    torch._guards:tracing
    torch._guards:TracingContext.try_get
    torch._ops:OpOverload
    torch._prims_common:clone_preserve_strides
    torch._C:_DisableAutocast
    torch._C:_autograd._get_current_graph_task_keep_graph
    """,
    for_strict=True,
)
