"""What a program on the stand-in node needs in place of ROCm's libraries."""

from functools import partial

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only


def stand_in_for_libraries():
    """The CUDA wheel has no MIOpen or AOTriton. These give results of the shapes that torch expects."""

    def like(tensor, image, weight):
        layout = torch._C._conv_determine_backend_memory_format(image, weight, torch._C._ConvBackend.Miopen)
        return torch.empty(tensor.shape, dtype=image.dtype, device=image.device, memory_format=layout)

    def forward(image, weight, bias, *rest):
        return like(torch.convolution(image.to("meta"), weight.to("meta"), None, *rest), image, weight)

    def backward(gradient, image, weight, bias_sizes, *rest):
        found = like(image, image, weight), like(weight, image, weight), weight.new_empty(gradient.size(1))
        return tuple(tensor if wanted else None for tensor, wanted in zip(found, rest[-1], strict=True))

    def attention(operator, *args, **kwargs):
        with FakeTensorMode() as mode:
            fakes = tree_map_only(torch.Tensor, mode.from_tensor, args)
            found = operator(*fakes, **kwargs)
        return tree_map_only(
            torch.Tensor,
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda"),
            found,
        )

    # Inductor prints each constant, which would take eager kernels that compute.
    printed = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda tensor, indent: printed(tensor.cpu(), indent)

    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", forward, "CUDA")
    library.impl("convolution_backward", backward, "CUDA")
    for kind in ("flash", "efficient"):
        for name in (f"_scaled_dot_product_{kind}_attention{half}" for half in ("", "_backward")):
            library.impl(name, partial(attention, getattr(torch.ops.aten, name)), "CUDA")
    return library
