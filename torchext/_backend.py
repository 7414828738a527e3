"""`torch.compile(model, backend="multiarch")`."""

from torchext import settings
from torchext.building.forecasts import forecast
from torchext.hooks import triton_hook
from torchext.hooks.backend import Backend
from torchext.hooks.enabling import enable
from torchext.inductor.fleet import is_rocm_node
from torchext.lookup.role import Role

multiarch = Backend(Role.NODE, forecast, enable)

# torch.compile imports this before the first trace. The backend itself is called only after it.
if settings.flag(settings.SKIP_TRACING) and is_rocm_node() and triton_hook.active() is None:
    enable()
