"""Importing the modules of a package: all at once, or each on the first use of a name that it exports."""

import ast
import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def import_submodules(package: str) -> None:
    """Import every direct submodule of the already imported `package`."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        import_module(f"{package}.{module.name}")


def create_export_loader(package: str) -> Callable[[str], object]:
    """Return a module-level `__getattr__` for the names that `package` imports under `if TYPE_CHECKING`.

    A command that uses one module of a large package then does not pay for importing the others.
    """
    syntax_tree = ast.parse(Path(str(sys.modules[package].__file__)).read_bytes())
    imports = (node for node in ast.walk(syntax_tree) if isinstance(node, ast.ImportFrom))
    module_by_name = {alias.name: node.module for node in imports for alias in node.names}

    def load_export(name: str) -> object:
        if not (module := module_by_name.get(name)):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(module), name)

    return load_export
