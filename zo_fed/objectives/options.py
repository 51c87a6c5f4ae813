"""The option that chooses what is trained on."""

from collections.abc import Callable, Mapping
from typing import Any

from zo_fed.config.plugins import Registry
from zo_fed.config.section import Section, option

# From a row of the data and the text that the model gave for it to a number. Higher is better.
RewardFunction = Callable[[Mapping[str, Any], str], float]
OBJECTIVES: Registry[RewardFunction | None] = Registry("objective", {"loss": None, "metric": None})


class ObjectiveOptions(Section):
    """The task"""

    objective: str = option(
        "loss",
        "What training improves: the cross-entropy loss, the task's own metric, or a reward that "
        "a plugin registers.",
    )

    @property
    def reward(self) -> RewardFunction | None:
        return OBJECTIVES[self.objective]
