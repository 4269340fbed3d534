"""The mapping type that user code receives for a nested section of its settings.

Checkpoints of user modules contain pickles of it, so its module and class name are a stored format.
"""

from typing import Any


class _Section(dict[str, Any]):
    """A dict whose keys are also attributes, like the DictConfig that Hydra would pass."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


ConfigSection = _Section
