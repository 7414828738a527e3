"""`torch.compile(model, backend="multiarch")`."""

from torchext.building.forecasts import forecast
from torchext.inductor.backend import Backend
from torchext.inductor.role import Role

multiarch = Backend(Role.NODE, forecast)
