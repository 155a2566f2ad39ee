"""Large files stay loose objects in the store, so that histories and checkouts share them through hard links."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MIN_LARGE_OBJECT_BYTES = 1 << 19  # Compressed.


def list_large_objects(objects_directory: Path) -> set[str]:
    """Return the ids of the large loose objects in `objects_directory`."""
    object_ids = set()
    for file in objects_directory.glob("??/[0-9a-f]*"):
        with suppress(FileNotFoundError):
            if file.stat().st_size >= MIN_LARGE_OBJECT_BYTES:
                object_ids.add(file.parent.name + file.name)
    return object_ids


def link_loose_objects(object_ids: Iterable[str], source_directory: Path, target_directory: Path) -> None:
    """Link the loose objects `object_ids` from one objects directory to another, unless they are already there."""
    for object_id in object_ids:
        path = Path(object_id[:2], object_id[2:])
        link_or_copy_file(source_directory / path, target_directory / path)


def link_or_copy_file(source: Path, target: Path) -> None:
    """Create `target` and its parents if necessary. Neither file may ever be modified."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(source)
        except OSError:  # The file system has no hard links.
            shutil.copyfile(source, target)
