"""`torch.compile(model, backend="multiarch")`."""

from torchext import settings
from torchext.building.forecasts import forecast
from torchext.inductor.backend import Backend
from torchext.inductor.enabling import enable
from torchext.inductor.fleet import is_rocm_node
from torchext.inductor.role import Role
from torchext.serving import hook

multiarch = Backend(Role.NODE, forecast)

# torch.compile imports this before the first trace. The backend itself is called only after it.
if settings.flag(settings.SKIP_TRACING) and is_rocm_node() and hook.active() is None:
    enable()
