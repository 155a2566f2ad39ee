"""Compiler caches that outlive a command.

Only caches that are keyed by the content of their inputs qualify. Only checks of the user's own files write them, so
code that a model wrote cannot insert an entry that changes another check's result.
"""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from swarm_ray.sandbox.compiled_extensions import is_native_source
from swarm_ray.sandbox.trees import remove_path
from swarm_ray.utils.atomic_files import write_file_atomically

SANDBOX_CACHE_DIRECTORY = Path("/run/swarm/cache")
VARIABLES_BY_PROGRAM = {
    "go": {"GOCACHE": f"{SANDBOX_CACHE_DIRECTORY}/go"},
    # In direct mode, ccache misses a new header that shadows another.
    "ccache": {"CCACHE_DIR": f"{SANDBOX_CACHE_DIRECTORY}/ccache", "CCACHE_NODIRECT": "1"},
}
# Go ignores test results from before this time in nanoseconds, which `go clean -testcache` sets to the present.
_GO_TEST_EXPIRY_TIME = 2**63 - 1


@dataclass(frozen=True)
class BuildCache:
    """The caches of `programs` in `directory`. Unless `is_writable`, a command's changes to them are discarded."""

    directory: Path
    programs: tuple[str, ...]
    is_writable: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for program in self.programs for name, value in VARIABLES_BY_PROGRAM[program].items()}

    def prepare_directory(self) -> bool:
        """Return whether the cache exists, after creating it in place of its siblings if `is_writable`. Blocks."""
        expiry_path = self.directory / "go/testexpire.txt"  # Without this file, Go would reuse test results.
        if self.is_writable and not expiry_path.exists():
            for other_directory in set(self.directory.parent.glob("*")) - {self.directory}:
                remove_path(other_directory)
            expiry_path.parent.mkdir(parents=True, exist_ok=True)
            write_file_atomically(expiry_path, b"%d\n" % _GO_TEST_EXPIRY_TIME)
        return expiry_path.exists()


def find_caching_programs(search_path: str | None) -> list[str]:
    """Return the keys of `VARIABLES_BY_PROGRAM` that are installed in `search_path`."""
    return [program for program in VARIABLES_BY_PROGRAM if shutil.which(program, path=search_path)]


def is_cache_applicable(program: str, project_paths: Collection[str]) -> bool:
    """Return whether a project with `project_paths` can use the cache of `program`.

    Go does not notice a change to a C header outside the package that includes it, so C sources rule its cache out.
    """
    has_native_sources = any(not path.endswith(".go") and is_native_source(Path(path)) for path in project_paths)
    if program == "go":
        return not has_native_sources and any(path.endswith(".go") for path in project_paths)
    return has_native_sources
