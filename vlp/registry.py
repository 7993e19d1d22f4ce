"""The families, encoders, evaluation tasks and objectives that this process knows, by name.

Built-in entries register on import, as a plugin's do. A recipe or saved model names an entry, but imports nothing.
"""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from data_pipelines.errors import InputError, first_words
from vlp.notes import note

if TYPE_CHECKING:
    from vlp.evaluation.task import Task
    from vlp.modeling.family import Family

T = TypeVar("T")
DEFAULT_FAMILY = "contrastive"
PLUGIN_GROUP = "vlp.plugins"


class Registry(Generic[T]):
    """One kind of entry by name. The built-in ones and the installed plugins are imported on the first lookup."""

    def __init__(self, noun: str, builtin_package: str | None = None) -> None:
        self.noun, self._builtin_package = noun, builtin_package
        self._entries: dict[str, T] = {}
        self._plugins: dict[str, str] = {}

    def add(self, name: str, entry: T, defined_in: str) -> None:
        """`defined_in` is the name of the Python module. A plugin may replace its own entries, but no built-in one."""
        if not defined_in.startswith("vlp."):
            _import_builtins(self._builtin_package)
            if name in self._entries and name not in self._plugins:
                raise InputError(f"The {self.noun} {name!r} is built in. Register yours under another name.")
            self._plugins[name] = _plugin_name(defined_in)
        self._entries[name] = entry

    def all(self) -> Mapping[str, T]:
        _import_builtins(self._builtin_package)
        _import_plugins()
        return self._entries

    def get(self, name: str) -> T:
        if name not in self.all():
            choices = f" Choose from: {', '.join(self._entries)}." if self._entries else ""
            raise InputError(f"There is no {self.noun} {name!r}.{choices} If it is a plugin's, install or import that.")
        return self._entries[name]

    def plugin_of(self, name: str) -> str | None:
        """The package or script that registered it, or None for a built-in entry."""
        return self._plugins.get(name)


FAMILIES: "Registry[Family]" = Registry("family", "vlp.families")
TASKS: "Registry[Task]" = Registry("task", "vlp.evaluation.tasks")
ENCODERS: Registry[Callable[..., Any]] = Registry("encoder")
ENCODER_READERS: Registry[Callable[..., Any]] = Registry("reader of encoders", "vlp.hub.encoders")
"""By tower, what turns a published encoder's name in a recipe into settings."""
OBJECTIVES: Registry[Callable[..., Any]] = Registry("objective")


def _plugin_name(module_name: str) -> str:
    if module_name != "__main__":
        return module_name.partition(".")[0]
    return Path(getattr(sys.modules[module_name], "__file__", "a notebook")).name


@cache
def _import_builtins(package: str | None) -> None:
    if package:
        for member in pkgutil.iter_modules(import_module(package).__path__):
            import_module(f"{package}.{member.name}")


@cache
def _import_plugins() -> None:
    for plugin in entry_points(group=PLUGIN_GROUP):
        try:
            plugin.load()
        except Exception as error:  # One broken package must not stop work that does not need it.
            note(f"Warning: the plugin {plugin.name} could not be imported: {first_words(error)}")
