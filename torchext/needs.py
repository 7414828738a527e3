"""All that we need of torch and Triton beyond their public names, by the feature that needs it.

`doctor` checks the list, and `scripts/check_imports.py` that the source uses nothing else. A node checks a
feature of torch's before its code runs, so a release that lacks a name costs that feature and no other.
A line is a module, a colon and attributes, each with the parameters that it must take in brackets.
"""

import functools
import pkgutil
import re
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torchext.job.journal import warn_once
from torchext.patching import MissingHookPoint, lacking, require
from torchext.targets.installed import is_rocm_torch


def private(name: str) -> Any:
    """The module `torch.<name>`."""
    return import_module(f"torch.{name}")


@dataclass(frozen=True)
class Feature:
    without: str  # what happens where it cannot be had
    names: str
    for_strict: bool = False  # without it, a strict job might compile unseen
    releases: tuple[str, ...] = ()  # of torch, where it rests on behaviour that no probe can show

    def check(self) -> None:
        if (
            self.releases
            and (release := ".".join(import_module("torch").__version__.split(".")[:2])) not in self.releases
        ):
            raise lacking(
                f"it is known to be right on torch {', '.join(self.releases)}, and not on {release}"
            )
        for module, names in re.findall(r"([\w.]+):(.*)", self.names):
            try:
                home = pkgutil.resolve_name(f"{module}:")
            except ImportError as error:
                raise lacking(f"{module} cannot be imported ({error})") from None
            for path, parameters in re.findall(r"([\w.]+)(?:\((.*?)\))?", names):
                *owners, name = path.split(".")
                require(functools.reduce(require, owners, home), name, re.findall(r"\w+", parameters))

    def is_available(self, strict: bool = False) -> bool:
        """False, after one warning, where this release lacks it. If `strict` rests on it, an error."""
        try:
            self.check()
        except MissingHookPoint as error:
            if strict and self.for_strict:
                raise
            warn_once(f"{self.without}: {error.message}")
            return False
        return True


KERNELS = Feature(
    "Triton compiles as usual",
    """
    triton: knobs.amd knobs.cache.dir knobs.compilation knobs.language.default_fp_fusion knobs.runtime
    triton._C.libtriton: get_cache_invalidating_env_vars
    triton.backends.amd.compiler: HIPBackend.parse_options HIPBackend.pack_metadata
    triton.backends.compiler: GPUTarget
    triton.compiler: ASTSource.parse_options make_backend
    triton.compiler.compiler: compile(src, target, options) CompiledKernel
    triton.runtime: driver cache.get_cache_manager jit.JITCallable jit.JITFunction
    triton: knobs.cache.manager_class
    """,
)
COMPILING = Feature(
    "no kernel can be built, and a node leaves its misses to Triton",
    """
    triton._C.libtriton: amd.link_hsaco ir.module.verify ir.parse_mlir_module llvm.init_targets
    triton._C.libtriton: ir.module.str_nodebug
    triton.backends.amd.compiler: HIPBackend.add_stages HIPBackend.get_codegen_implementation
    triton.backends.compiler: Language
    triton.compiler: ASTSource.make_ir CompilationError compiler.filter_traceback
    triton.experimental.gluon._runtime: GluonASTSource
    triton.runtime: driver.__class__.active
    """,
)
C_HELPER = Feature(
    "a node needs a C compiler", "triton.backends.amd.driver: compile_module_from_src(src, name)"
)
EVERY_CONFIG = Feature(
    "a recording lacks the configs that lost in autotuning results on disk",
    "triton.runtime.autotuner: Autotuner.prune_configs(kwargs)",
)
TRITON_WINNERS = Feature(
    "@triton.autotune times its configs in each process",
    "triton.runtime.autotuner: Autotuner.prune_configs(kwargs) Autotuner._bench(config)",
)
COMPILE_PROCESSES = Feature(
    "Inductor's compile processes may work without torchext",
    "torch._inductor.async_compile: AsyncCompile.use_process_pool shutdown_compile_workers _pool_set",
    for_strict=True,
)
WARM_RECORDING = Feature(
    "a recording may lack the kernels that are in Inductor's own cache",
    """
    torch._inductor.triton_bundler: TritonBundler.load_autotuners
    torch._inductor.codecache: PyCodeCache.modules_no_attr.clear
    """,
)
STRICT_TEMPLATES = Feature(
    "a matrix kernel that is not prebuilt may drop out of Inductor's tuning unseen",
    """
    torch._inductor.select_algorithm:AlgorithmSelectorCache.make_precompile_fn(precompilation_timeout_seconds)
    torch._inductor.select_algorithm: AlgorithmSelectorCache.make_benchmark_fn
    torch._inductor.config: autotune_in_subproc
    """,
)
WINNERS = Feature(
    "Inductor keeps the winners of its tuning itself, and packs do not carry them",
    """
    torch._inductor.runtime.autotune_cache: AutotuneCache.create(inductor_meta, filename, configs_hash)
    torch._inductor.runtime.autotune_cache: AutotuneCache.local_cache
    torch._inductor.runtime.triton_heuristics: CachingAutotuner(autotune_cache_info)
    torch._inductor.runtime.triton_heuristics: CachingAutotuner._dynamic_scale_rblock
    torch._inductor.runtime.triton_heuristics: CachingAutotuner.coordinate_descent_tuning
    torch._inductor.runtime.triton_heuristics: CachingAutotuner.autotune_to_one_config CachingAutotuner.bench
    torch._inductor.runtime.triton_heuristics: CachingAutotuner.maybe_clone_args
    torch._inductor.utils: clone_preserve_strides
    torch._inductor.runtime.coordinate_descent_tuner: CoordescTuner.autotune(func, baseline_config)
    torch.compiler.config: cache_key_tag
    """,
)
EXTENSIONS = Feature(
    "torch builds its extensions as usual",
    """
    torch.utils.cpp_extension: _jit_compile(name, sources, extra_include_paths, build_directory, with_cuda)
    torch.utils.cpp_extension: _jit_compile(is_python_module, is_standalone) _import_module_from_library
    torch.utils.cpp_extension: JIT_EXTENSION_VERSIONER _get_exec_path _is_cuda_file
    torch.utils.hipify.hipify_python: HIPIFY_FINAL_RESULT
    """,
)
CPU_KERNELS = Feature(
    "Inductor compiles its C++ as usual",
    """
    torch._inductor.codecache: CppCodeCache.load_async(main_code) CppCodeCache._load_library cache_dir
    torch._inductor.cpp_builder: _get_optimization_cflags
    torch._inductor.cpu_vec_isa: VecISA.check_build(code) VecISA.build_arch_flags pick_vec_isa
    torch._inductor.config: cpp_cache_precompile_headers aot_inductor.debug_compile
    """,
)
AOTI_KERNELS = Feature(
    "AOTInductor bundles kernels by itself",
    """
    torch._inductor.runtime.triton_heuristics: CachingAutotuner.save_gpu_kernel(stream, launcher)
    torch._inductor.codecache: CudaKernelParamCache.get
    torch._inductor.config: aot_inductor.emit_multi_arch_kernel
    """,
)
AOTI_BUNDLES = Feature(  # apart, because this module is slow to import
    AOTI_KERNELS.without,
    "torch._inductor.rocm_multiarch_utils: "
    "compile_multiarch_bundle_from_llvm_ir(llvm_ir_path, output_bundle_path)",
)
TORCH_TARGETS = Feature("the default fleet leaves out torch's own targets", "torch._C: _cuda_getArchFlags")
DEFAULT_BACKEND = Feature(
    "Inductor is called without torch.compile's own wrapper, so a reset keeps its CUDA graphs",
    "torch: _TorchCompileInductorWrapper(mode, options, dynamic)",
)
GRAPHS = Feature(
    "graphs are compiled by Inductor and not stored",
    """
    torch._functorch._aot_autograd.autograd_cache: autograd_cache_key(example_inputs, config) check_node_safe
    torch._functorch._aot_autograd.autograd_cache: AOTAutogradCachePickler.get_hash
    torch._functorch._aot_autograd.autograd_cache: AOTAutogradCache._lookup(key, args)
    torch._functorch._aot_autograd.autograd_cache: AOTAutogradCache.save(key, entry)
    torch._functorch._aot_autograd.autograd_cache: AOTAutogradCache._filter_backed_symints
    torch._functorch._aot_autograd.autograd_cache: AOTAutogradCache.evaluate_guards
    torch._functorch._aot_autograd.autograd_cache: BypassAOTAutogradCache
    torch._dynamo.backends.common: aot_module_simplified
    torch._functorch._aot_autograd.schemas: ViewAndMutationMeta(bw_donated_idxs)
    torch._functorch.config: enable_autograd_cache bundled_autograd_cache force_non_lazy_backward_lowering
    torch._functorch.config: autograd_cache_allow_custom_autograd_functions
    torch._dynamo.config: caching_precompile
    torch._inductor.config: fx_graph_cache bundle_triton_into_fx_graph_cache compile_threads force_shape_pad
    torch.compiler.config: force_disable_caches
    torch._inductor.compile_fx: compile_fx(inner_compile, config_patches) compile_fx_inner
    torch._inductor.async_compile: AsyncCompile.wakeup
    torch._inductor.codecache: CacheBase.get_system code_hash
    torch._inductor.cpu_vec_isa: pick_vec_isa
    torch._inductor.fx_passes.pad_mm: _should_pad
    torch._inductor.lowering: fallbacks lowerings
    torch._inductor.fx_passes.joint_graph: patterns pass_patterns
    torch._inductor.fx_passes.post_grad: pass_patterns
    torch._inductor.codegen.wrapper: user_defined_triton_kernel_transitive_closure_source_code
    torch._inductor.config: cpp.dynamic_threads cpp.threads freezing max_autotune max_autotune_gemm
    torch._inductor.config: patch force_disable_caches unsafe_marked_cacheable_functions
    torch._functorch._aot_autograd.autograd_cache: sanitize_gm_for_cache
    torch._higher_order_ops.triton_kernel_wrap: kernel_side_table
    torch._library: custom_ops.OPDEFS.get custom_ops.CustomOpDef simple_registry.singleton.find
    torch._ops: HigherOrderOperator OperatorBase OpOverloadPacket
    torch._C: _dispatch_has_kernel_for_dispatch_key _is_any_autocast_enabled
    torch.distributed: distributed_c10d._world.pg_names ProcessGroup.rank
    torch.fx.experimental._config: backed_size_oblivious
    torch._inductor.runtime.cache_dir_utils: cache_dir
    torch.utils._triton: triton_hash_with_backend
    torch.utils._python_dispatch: _disable_current_modes is_traceable_wrapper_subclass
    torch.utils._pytree: tree_leaves tree_map tree_map_only
    torch._subclasses: FakeTensor FakeTensorMode.dispatch(func, types, args, kwargs) fake_tensor.is_fake
    torch: _guards.tracing _guards.TracingContext.try_get _ops.OpOverload _prims_common.clone_preserve_strides
    torch._C: _DisableAutocast _autograd._get_current_graph_task_keep_graph
    torch._guards: Source
    torch._C: _VariableFunctions
    torch.library: _impls
    torch.fx.node: _side_effectful_functions
    torch._decomp: meta_table
    """,
    for_strict=True,
)
LOWERED_GRAPHS = Feature(
    "a graph that torch cannot cache whole is compiled by Inductor and not stored",
    """
    torch._inductor.compile_fx: fx_codegen_and_compile(gm, example_inputs, inputs_to_check)
    torch._inductor.codecache: FxGraphHashDetails FxGraphCachePickler FxGraphCache._check_can_cache
    torch._inductor.codecache: FxGraphCache._filter_backed_symints FxGraphCache._get_shape_env
    torch._inductor.output_code: CompiledFxGraphConstantsWithGm CompiledFxGraph.after_deserialization
    torch._inductor.utils: get_donated_idxs
    """,
)
DECISIONS = Feature(
    "the timings of padding and templates are not shared",
    """
    torch._inductor.fx_passes.pad_mm: should_pad_bench_key is_mm_compute_bound get_cached_should_pad
    torch._inductor.codecache: PersistentCache.lookup(choices, op, inputs, benchmark)
    torch._inductor.codegen.triton: TritonScheduling.benchmark_codegened_module(mod)
    """,
)
FRAMES = Feature(
    "frames are neither stored nor used, so Dynamo traces as usual",
    """
    torch._C._dynamo.guards: GuardManager RootGuardManager DictGuardManager GlobalStateGuard
    torch._C: DispatchKeySet.from_raw_repr _jit_get_schemas_for_operator
    torch._dynamo.convert_frame: _compile(code, globals, locals, closure, compiler_fn, cache_size, compile_id)
    torch._dynamo.convert_frame: exceeds_recompile_limit innermost_backend wrap_guarded_code get_compile_pg
    torch._dynamo.guards: GuardBuilder.add_python_lambda_leaf_guard_to_root GuardManagerWrapper
    torch._dynamo.guards: CheckFunctionManager(f_code, output_graph) build_guard_function _get_closure_vars
    torch._dynamo.variables: builder.VariableBuilder functions.invoke_and_store_as_constant
    torch._dynamo.variables: TorchInGraphFunctionVariable.call_function PythonModuleVariable
    torch._dynamo.variables: ConstDictVariable.clone SetVariable.set_items BuiltinVariable ConstantVariable
    torch._dynamo.variables: dicts.DictViewVariable PolyfilledFunctionVariable.call_function
    torch._dynamo.symbolic_convert: InstructionTranslatorBase.load_builtin InstructionTranslator.current_tx
    torch._dynamo.symbolic_convert: InstructionTranslatorBase.run
    torch._dynamo: source.NonSerializableSetGetItemSource.reconstruct source.CurrentStreamSource.reconstruct
    torch._dynamo: codegen.PyCodegen.get_instructions
    torch._C: _dispatch_tls_local_include_set _dispatch_tls_local_exclude_set
    torch._functorch._aot_autograd.utils: top_saved_tensors_hooks saved_tensors_hooks_are_inlineable
    torch._decomp: decomposition_table
    torch._dynamo: config.error_on_recompile eval_frame.skip_code output_graph.get_builtins_dict
    torch._dynamo: config.patch config.use_lamba_guard_for_object_aliasing polyfills
    torch._dynamo: config.skip_guards_on_constant_func_defaults
    torch._dynamo.variables.functions: bind_args_cached(func, tx, fn_source)
    torch._dynamo: resume_execution.ContinueExecutionCache.lookup source.is_from_skip_guard_source
    torch._dynamo: pgo.update_automatic_dynamic pgo.get_code_state pgo.CodeId.make utils.CleanupHook.create
    torch._dynamo.output_graph: OutputGraph.call_user_compiler(gm, example_inputs)
    torch._inductor.config: triton.cudagraphs get_config_copy
    torch: _TorchCompileWrapper _TorchCompileInductorWrapper.get_compiler_config
    torch._dynamo.eval_frame: get_compiler_fn innermost_fn
    torch._inductor.cudagraph_utils: BoxedDeviceIndex
    torch._inductor.utils: BoxedBool
    torch._inductor.codecache: FxGraphCache.cache_hit_post_compile(graph, cache_info, constants)
    torch: _guards.ChainedSource overrides._get_current_function_mode_stack utils._device.CURRENT_DEVICE
    torch: utils._pytree.SUPPORTED_NODES fx.experimental.symbolic_shapes.ShapeEnv
    """,
    releases=("2.11", "2.12", "2.13", "2.14", "2.15", "2.16"),
)
TRACES = Feature(
    "Dynamo's traces are a little slower, and are not timed",
    "torch._dynamo: convert_frame._compile eval_frame._optimize utils.compilation_time_metrics",
)
ANY_SIZE = Feature(
    "a process's first input needs a graph of its own sizes",
    """
    torch._dynamo.pgo: update_automatic_dynamic(tx, name, entry) FrameStateSizeEntry auto_dynamic auto_unset
    torch._dynamo: config.automatic_dynamic_shapes exc.TensorifyScalarRestartAnalysis
    torch: _dynamo.symbolic_convert.InstructionTranslator.current_tx _guards.CompileContext.try_get
    """,
)
VIRTUAL_GPU = Feature(
    "no model can be built, verified or forecast here",
    """
    torch._C: DisableTorchFunction DispatchKey.CPU DispatchKey.CUDA DispatchKeySet _DisablePythonDispatcher
    torch._C: _DisableTorchDispatch _autograd.DeviceType _dispatch_get_registrations_for_dispatch_key
    torch._C: _dispatch_has_kernel _should_allow_numbers_as_tensors _from_dlpack _to_dlpack
    torch._C: _ConvBackend.Miopen _conv_determine_backend_memory_format _select_conv_backend
    torch._C: _ensureCUDADeviceGuardSet _get_sdp_priority_order _dynamo.guards._empty_strided_cuda
    torch.cuda: Event Stream default_generators graphs._cuda_isCurrentStreamCapturing _CudaDeviceProperties
    torch.cuda: _cached_device_count _cudart _exchange_device _maybe_exchange_device _initialized
    torch.cuda: _is_in_bad_fork _device_count_amdsmi _register_triton_kernels
    torch: version.cuda version.hip library._impls library.get_kernel _library.utils.lookup_op
    torch._dynamo: exc.BackendCompilerFailed maybe_mark_dynamic utils.common_constant_types utils.counters
    torch._inductor.compile_fx: cudagraphify(model)
    torch._inductor: list_mode_options codecache.torch_key runtime.hints.DeviceProperties
    torch._inductor.runtime.benchmarking: benchmarker.benchmark_gpu
    triton.runtime.cache: triton_key
    torch._inductor.graph: GraphLowering._compile_to_module_lines
    torch._inductor.runtime.triton_helpers: set_driver_to_gpu
    torch._inductor.runtime.triton_heuristics: CachingAutotuner.run CachingAutotuner._precompile_config
    torch._inductor.runtime.triton_heuristics: CachingAutotuner.precompile(static_triton_bundle_key)
    torch._inductor.runtime.triton_heuristics: CachingAutotuner._dynamic_scale_rblock
    torch._inductor.runtime.triton_heuristics: StaticTritonCompileResult.can_statically_launch
    torch.utils: _python_dispatch.TorchDispatchMode _triton.has_triton
    torch._C: _dynamo.eval_frame.set_code_exec_strategy _set_cudnn_enabled
    torch: UntypedStorage.resize_ UntypedStorage.size UntypedStorage.from_file load
    torch.cuda: CUDAGraph graph_pool_handle
    torch._inductor.codecache: PyCodeCache.load_by_key_path(key, path)
    triton.backends.amd.driver: HIPDriver.is_active HIPDriver.get_current_target
    triton: backends.backends backends.driver.GPUDriver runtime.driver._active runtime.driver._default
    """,
)
COMMANDS = Feature(
    "no command can be built or verified here",
    """
    torch._logging: _init_logs
    torch._dynamo.callback: callback_handler.install_callbacks
    torch._C: _dispatch_get_all_op_names _distributed_c10d.FakeWork.boxed
    torch._C: _distributed_c10d.FakeProcessGroup._create_internal
    torch.distributed: Reducer Logger ProcessGroup.unbox _verify_params_across_processes
    torch.distributed.distributed_c10d: rendezvous _new_process_group_helper(backend) _world.pg_backend_config
    torch.distributed: _register_comm_hook _register_builtin_comm_hook
    torch.distributed.launcher.api: launch_agent(config, entrypoint, args)
    """,
)
VLLM_GRAPHS = Feature(
    "vLLM compiles its graphs as usual",
    """
    torch._dynamo: guards.CheckFunctionManager(f_code, output_graph) package.SystemInfo.check_compatibility
    torch._inductor: codecache.torch_key config.save_config_portable
    torch._inductor.scheduler: Scheduler.speedup_by_combo_kernel
    torch._functorch.config: save_config_portable
    """,
)
FORECASTS = Feature(
    "a running model's graphs are not built for the rest of the fleet",
    """
    torch._dynamo: source.LocalSource symbolic_convert.TensorifyState.specialize utils.get_metrics_context
    torch._higher_order_ops.triton_kernel_wrap: kernel_side_table
    torch._library: custom_ops.OPDEFS.get simple_registry.singleton.find
    torch.fx._graph_pickler: GraphPickler.loads Options(ops_filter)
    torch: fx.graph_module._get_attr _ops.OpOverloadPacket
    """,
)
# Patched only where a release has them: _combo_sequential_autotune, _serialize_inductor_choices, and Ray's
# validate_placement_group.
# Used by frames where a release has them: tp_getattro_impl or var_getattr, SideEffectsProxyDict,
# EnumVariable, get_local_state, py_operator and temporarily_clear_torch_function_mode_stack.
# Used only under SGLang: torch._dynamo.eval_frame.reset_code.
FEATURES = {name.lower(): value for name, value in list(globals().items()) if isinstance(value, Feature)}


def lacking_features() -> dict[str, str]:
    """Why this torch and Triton cannot have each feature that they lack."""
    found = {}
    for name, feature in FEATURES.items():
        try:
            if feature is not TORCH_TARGETS or is_rocm_torch():
                feature.check()
        except MissingHookPoint as error:
            found[name] = error.message
    return found
