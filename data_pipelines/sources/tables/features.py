"""The class names that the `datasets` library keeps in a data set's features."""

from collections.abc import Mapping
from typing import Any

from data_pipelines.sources.faults import as_text


def class_names_in(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """By column, or by a path such as `objects.category`. `features` are as `Features.to_dict` gives them."""
    classes = {}
    for name, kind in features.items():
        while (isinstance(kind, list) and kind) or (isinstance(kind, dict) and "feature" in kind):  # A list's items.
            kind = kind[0] if isinstance(kind, list) else kind["feature"]
        if isinstance(kind, dict) and isinstance(kind.get("names"), list):  # In a record, `names` may be a field.
            classes[name] = list(map(as_text, kind["names"]))
        elif isinstance(kind, dict):
            classes |= {f"{name}.{field}": names for field, names in class_names_in(kind).items()}
    return classes
