"""Stand-ins for the native half of DistributedDataParallel, which calls the GPU's runtime.

Every rank is taken to have this one's gradients, so their mean leaves them as they are.
"""

import os
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from torchext.gpu.stand_ins import nothing, untraced
from torchext.patching import Patches

_TYPE_NAMES = {torch.float16: "c10::Half", torch.bfloat16: "c10::BFloat16", torch.float64: "double"}


def _native(cls: Any) -> Any:
    """Dynamo breaks its graph at a native method, and so at each of these."""
    for name, method in list(vars(cls).items()):
        if callable(method):
            setattr(cls, name, opaque := untraced(method))
            opaque._torchdynamo_disable = True  # type: ignore[attr-defined]
    return cls


@_native
class Reducer:
    """Holds the memory of its buckets, and exchanges nothing."""

    def __init__(
        self,
        parameters: list[Any],
        indices: list[list[int]],
        limits: list[int],
        group: Any,
        sparse: Any = (),
        cap: int = 25 << 20,
        find_unused: bool = False,
        as_view: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.parameters, self.group = parameters, group
        self.buckets = [
            parameters[each[0]].new_empty(sum(parameters[at].numel() for at in each)) for each in indices
        ]
        self.options = {
            "bucket_cap_bytes": cap,
            "find_unused_parameters": int(find_unused),
            "gradient_as_bucket_view": int(as_view),
        }

    def _rebuild_buckets(self) -> bool:
        return False  # they keep their order

    def _ddp_graph_static(self) -> bool:
        return False  # no iteration was watched

    def _should_finalize_after_backward(self) -> bool:
        return False  # no exchange is ever under way

    def _get_zeros_like_grad_buckets(self) -> list[Any]:
        return []  # a rank that has joined has no exchange to match

    def _get_local_used_map(self) -> Any:
        return self.parameters[0].new_zeros(len(self.parameters), dtype=torch.int32)

    def get_backward_stats(self) -> list[int]:
        return [0] * len(self.parameters)

    def _run_comm_hook(self, bucket: Any) -> Any:
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    _run_allreduce_hook = _run_comm_hook

    # These return nothing in torch either.
    prepare_for_forward = prepare_for_backward = set_logger = _autograd_hook = _delay_all_reduce = nothing
    _check_reducer_finalized = _install_post_backward_futures = _push_all_rebuilt_params = nothing
    _remove_autograd_hooks = _reset_state = _update_process_group = _set_forward_pass_work_handle = nothing
    _set_ddp_runtime_logging_sample_rate = _set_mixed_precision_param_dtype = _set_static_graph = nothing
    _set_optimizer_in_backward = _set_sparse_metadata = nothing
    _set_manual_finalization_required = _finalize_backward_manual = nothing


@_native
class Logger:
    """Knows how the model was wrapped. It has no timings."""

    def __init__(self, reducer: Reducer) -> None:
        parameters, group = reducer.parameters, reducer.group
        self._texts = {
            "backend_name": str(dist.get_backend(group)),
            "bucket_sizes": ", ".join(str(bucket.nbytes) for bucket in reducer.buckets),
            "dtypes": ", ".join(sorted({_TYPE_NAMES.get(each.dtype, "float") for each in parameters})),
            **{name.lower(): os.environ.get(name, "N/A") for name in ("MASTER_ADDR", "MASTER_PORT")},
        }
        self._numbers = {
            "rank": group.rank(),
            "world_size": group.size(),
            "iteration": 0,
            "num_parameter_tensors": len(parameters),
            "total_parameter_size_bytes": sum(each.nbytes for each in parameters),
            "is_multi_device_module": int(len({each.device for each in parameters}) > 1),
            **reducer.options,
        }

    def set_construction_data_and_log(
        self, name: str, devices: list[int], output: int, broadcasts: bool, has_sync_bn: bool, *_: Any
    ) -> None:
        self._texts |= {"module_name": name, "device_ids": ", ".join(map(str, devices))}
        self._numbers |= {
            "output_device": output,
            "broadcast_buffers": int(broadcasts),
            "has_sync_bn": int(has_sync_bn),
        }

    def set_error_and_log(self, error: str) -> None:
        self._texts["error"], self._numbers["has_error"] = error, 1

    def _set_comm_hook_name(self, name: str) -> None:
        self._texts["comm_hook"] = name

    def _set_uneven_input_join(self) -> None:
        self._numbers["join_uneven_inputs"] = 1

    def _set_static_graph(self) -> None:
        self._numbers["static_graph"] = 1

    def _get_ddp_logging_data(self) -> Any:
        return SimpleNamespace(strs_map=dict(self._texts), ints_map=dict(self._numbers))

    set_runtime_stats_and_log = nothing


def install(patches: Patches) -> None:
    patches.set(dist, "Reducer", Reducer)
    patches.set(dist, "Logger", Logger)
    for name in ("_verify_params_across_processes", "_register_comm_hook", "_register_builtin_comm_hook"):
        patches.set(dist, name, nothing)
