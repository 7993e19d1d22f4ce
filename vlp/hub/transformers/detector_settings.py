"""A detector's threshold and class names in config.json, where transformers keeps keys that it does not know."""

from typing import Any

from vlp.config.recipe_files import Tree

_KEYS = {"threshold": "vlp_threshold", "classes": "vlp_classes"}


def store_detector_settings(config: Any, settings: Any) -> None:
    for ours, theirs in _KEYS.items():
        setattr(config, theirs, getattr(settings, ours))


def stored_detector_settings(config: Any) -> Tree:
    """Empty for a model that vlp did not export."""
    return {ours: getattr(config, theirs) for ours, theirs in _KEYS.items() if hasattr(config, theirs)}
