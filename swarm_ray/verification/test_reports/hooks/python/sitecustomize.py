"""Patches unittest's runner when it is imported, and then runs the `sitecustomize` that this file shadows."""

import os
import sys
from importlib.machinery import PathFinder

_HOOK_DIRECTORY = os.path.dirname(__file__)


class _UnittestRunnerFinder:
    """Importing unittest here instead would slow the start of every Python process."""

    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "unittest.runner" else None
        hooks_spec = spec and PathFinder.find_spec("swarm_ray_test_hooks", [_HOOK_DIRECTORY])
        if not hooks_spec:
            return None
        execute_module = spec.loader.exec_module

        def execute_and_patch_module(module):
            execute_module(module)
            _load_module(hooks_spec).patch_unittest_runner(module.TextTestRunner)

        spec.loader.exec_module = execute_and_patch_module
        return spec


def _load_module(spec):
    from importlib.util import module_from_spec

    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_shadowed_module():
    other_directories = [path for path in sys.path if not os.path.exists(os.path.join(path, "swarm_ray_test_hooks.py"))]
    spec = PathFinder.find_spec("sitecustomize", other_directories)
    if spec and spec.loader:
        _load_module(spec)


sys.meta_path.insert(0, _UnittestRunnerFinder())
_run_shadowed_module()
