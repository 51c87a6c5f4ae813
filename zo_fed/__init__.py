"""Zeroth-order federated fine-tuning: forward passes on the clients, scalars on the wire."""

import importlib
from typing import Any

__version__ = "0.1.0"

# The Python interface, by the module that holds each name. It is imported on first use, because
# the master must start without torch.
_INTERFACE = {
    "api": ("simulate", "predict", "train", "load_model", "Run"),
    "registry": (
        "register_method",
        "register_reward",
        "register_scaling",
        "register_task",
        "register_aggregator",
        "register_estimator",
        "register_directions",
    ),
    "tasks.task": ("TextTask", "ModuleTask"),
    "errors": ("RunError", "InputError"),
}
__all__ = [name for names in _INTERFACE.values() for name in names]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    for module, names in _INTERFACE.items():
        if name in names:
            return getattr(importlib.import_module(f"zo_fed.{module}"), name)
    raise AttributeError(f"module 'zo_fed' has no attribute {name!r}")
