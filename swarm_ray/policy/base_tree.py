"""The inputs of the write policy: the tree that an attempt started from, and a change to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


class BaseTree(Protocol):
    """Read access to the tree that an attempt started from. `links` maps each symlink to its target."""

    @property
    def files(self) -> Sequence[str]: ...

    @property
    def links(self) -> Mapping[str, str]: ...

    def read_file(self, path: str) -> bytes | None: ...


@dataclass(frozen=True)
class FileEdit:
    """A change to one path, whose new content is read lazily."""

    path: str
    read_content: Callable[[], bytes | None]  # Called only if a rule needs it. None means deleted.
    link_target: str | None = None  # Set if the path becomes a symlink.
