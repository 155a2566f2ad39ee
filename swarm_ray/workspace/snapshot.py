"""Snapshots: the current content of a workspace, including uncommitted work, as a commit in the store."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from swarm_ray.policy.secret_files import contains_credentials, is_credential_path
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.workspace import ignore
from swarm_ray.workspace.git import SAFE_DIRECTORY_OPTIONS, Git, GitError, create_isolated_git

SNAPSHOT_INDEX_NAME = "snapshot.index"
SNAPSHOT_LOCK_NAME = "snapshot.lock"
# With a fixed date, the same files give the same commit, which other nodes may already have.
_COMMIT_DATE = "946684800 +0000"
_MAX_LOOSE_FILE_COUNT = 100
_MAX_PACKED_FILE_BYTES = 1 << 20
_MAX_PACK_BYTES = 32 << 20
_MAX_CREDENTIAL_FILE_BYTES = 1 << 20
_CONFIG_LOCATION_VARIABLES = (
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
)


@dataclass(frozen=True)
class Snapshot:
    """A workspace's commit and ignore rules. `user_head_commit` is the HEAD of the user's repository, or ""."""

    commit: str
    ignore_rules: str
    user_head_commit: str


def take_snapshot(store: Git, workspace: Path) -> Snapshot:
    """Commit the files of `workspace` to `store`, except untracked ones that are ignored or store credentials.

    Raises `SwarmError` if `workspace` is not a directory.
    """
    if not workspace.is_dir():
        raise SwarmError(f"The workspace {workspace} is not a directory. Create it, or name another.")
    workspace = workspace.resolve()
    index_path = store.cwd / SNAPSHOT_INDEX_NAME
    head = create_isolated_git(workspace).run_for_text(
        *SAFE_DIRECTORY_OPTIONS, "rev-parse", "--quiet", "--verify", "HEAD", allowed_exit_codes=(0, 1, 128)
    )
    with acquire_inheritable_lock(store.cwd / SNAPSHOT_LOCK_NAME) as lock_descriptor:
        paths, rules = _collect_paths_and_rules(store, workspace, "")
        git = store.with_work_tree(workspace, index_path, lock_descriptor).with_env(
            GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="core.fsyncMethod", GIT_CONFIG_VALUE_0="batch"
        )
        index_path.with_name(f"{SNAPSHOT_INDEX_NAME}.lock").unlink(missing_ok=True)
        try:
            tree = _write_tree(git, paths)
        except GitError:  # The index is only a cache, and a system crash may have corrupted it.
            index_path.unlink(missing_ok=True)
            tree = _write_tree(git, paths)
        commit = commit_snapshot_tree(git, tree)
    rules_text = "\n".join([*ignore.DEFAULT_RULES, *rules, *ignore.MANDATORY_RULES, ""])
    ignore_rules = os.fsencode(rules_text).decode(errors="replace").replace("\ufffd", "?")
    return Snapshot(commit=commit, ignore_rules=ignore_rules, user_head_commit=head)


def commit_snapshot_tree(git: Git, tree: str) -> str:
    """Return a parentless commit of `tree`, whose id depends only on `tree`."""
    return git.with_env(GIT_AUTHOR_DATE=_COMMIT_DATE, GIT_COMMITTER_DATE=_COMMIT_DATE).commit_tree(tree, "Snapshot")


def _write_tree(git: Git, paths: set[str]) -> str:
    """Make the index contain exactly `paths`, and return the id of its tree."""
    indexed_paths = set(git.run_for_records("ls-files", "-z"))
    git.stage_blobs(dict.fromkeys(indexed_paths - paths))
    if len(paths - indexed_paths) > _MAX_LOOSE_FILE_COUNT:
        _pack_small_files(git, sorted(paths - indexed_paths))
    git.add_paths(sorted(paths))
    return git.run_for_text("write-tree")


def _pack_small_files(git: Git, paths: list[str]) -> None:
    """Store the small files among `paths` in a few packs. As loose objects, each would need its own fsync."""
    stream = bytearray()
    for path in paths:
        file = git.cwd / path
        with suppress(OSError):  # Git reports an unreadable file when it adds that file.
            file_stat = file.lstat()
            if stat.S_ISREG(file_stat.st_mode) and file_stat.st_size < _MAX_PACKED_FILE_BYTES:
                content = file.read_bytes()
                stream += b"blob\ndata %d\n%s\n" % (len(content), content)
        if len(stream) > _MAX_PACK_BYTES or path == paths[-1]:
            git.run("-c", "pack.compression=1", "fast-import", "--quiet", "--depth=0", stdin=bytes(stream))
            stream.clear()


def _collect_paths_and_rules(store: Git, root: Path, prefix: str) -> tuple[set[str], list[str]]:
    """Return the files to snapshot under `root`, including nested repositories, and their ignore rules.

    `prefix` is the path of `root` within the workspace.
    """
    tracked_paths, outer_rules = _query_user_repository(root)
    exclude_file = store.cwd / "snapshot.exclude"
    exclude_file.write_bytes(os.fsencode("\n".join([*ignore.DEFAULT_RULES, *outer_rules, ""])))
    unignored_paths = store.with_work_tree(root, store.cwd / "no.index").run_for_records(
        *("ls-files", "-z", "--others", f"--exclude-from={exclude_file}", "--exclude-per-directory=.gitignore"),
        *(f"--exclude={rule}" for rule in ("!.gitignore", *ignore.MANDATORY_RULES)),
    )
    venvs = tuple(path.removesuffix("pyvenv.cfg") for path in unignored_paths if path.endswith("/pyvenv.cfg"))
    paths = {path for path in unignored_paths if not path.endswith("/") and not path.startswith(venvs)}
    nested_repositories = {path for path in unignored_paths if path.endswith("/")}
    for path in tracked_paths - paths:
        mode = _get_file_mode(root, path)
        if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            paths.add(path)
        elif stat.S_ISDIR(mode) and (root / path / ".git").exists():
            nested_repositories.add(f"{path}/")

    rules = list(ignore.translate_subdirectory_rules(outer_rules, prefix))
    for path in sorted((path for path in paths if f"/{path}".endswith("/.gitignore")), key=len):
        rules += ignore.translate_subdirectory_rules(
            ignore.read_rules(root / path), prefix + path.removesuffix(".gitignore")
        )
    rules += [f"/{ignore.escape_pattern(prefix + venv)}" for venv in venvs]
    credential_paths = [prefix + path for path in sorted(paths - tracked_paths) if is_credential_file(root, path)]
    paths = {prefix + path for path in paths}
    if credential_paths:  # These rules come first, so that a negated rule of the project overrides them.
        rules = [*(f"/{ignore.escape_pattern(path)}" for path in credential_paths), *rules]
        paths -= ignore.match_rules(store, "\n".join([*rules, ""]), credential_paths)
    for directory in sorted(nested_repositories):
        nested_paths, nested_rules = _collect_paths_and_rules(store, root / directory, prefix + directory)
        paths |= nested_paths
        rules += nested_rules
    return paths, rules


def is_credential_file(root: Path, path: str) -> bool:
    """Return whether `path` under `root` is named like a credential file and contains a credential."""
    if not (is_credential_path(path) and stat.S_ISREG(_get_file_mode(root, path))):
        return False
    with suppress(OSError), (root / path).open("rb") as stream:
        return contains_credentials(path, stream.read(_MAX_CREDENTIAL_FILE_BYTES))
    return True  # An unreadable file cannot be part of the snapshot.


def _get_file_mode(root: Path, path: str) -> int:
    """Return the `st_mode` of `path`, or 0 if it is missing or one of its parents is a symlink."""
    directory = (root / path).parent
    try:
        return (root / path).lstat().st_mode if directory.resolve() == directory else 0
    except OSError, RuntimeError:
        return 0


def _query_user_repository(root: Path) -> tuple[set[str], list[str]]:
    """Return the paths that the user's repository tracks under `root`, and the ignore rules that `root` inherits."""
    git = create_isolated_git(root)
    top_level = git.run_for_text(*SAFE_DIRECTORY_OPTIONS, "rev-parse", "--show-toplevel", allowed_exit_codes=(0, 128))
    if not top_level or not root.is_relative_to(top_level):
        return set(), _read_global_rules(Path(root.anchor))
    indexed_paths = git.run_for_records(*SAFE_DIRECTORY_OPTIONS, "ls-files", "-z")
    tracked_paths = {
        path for path in indexed_paths if not path.startswith((".swarm/", "./"))
    }  # "./" is a broken submodule itself.
    root_parts = root.relative_to(top_level).parts
    if root_parts:
        check_ignore_args = ("check-ignore", "--no-index", "-q", f"./{root.name}")
        if create_isolated_git(root.parent).run_unchecked(*SAFE_DIRECTORY_OPTIONS, *check_ignore_args).returncode == 0:
            return tracked_paths, _read_global_rules(root)  # An ignored directory is a separate project.
    exclude_file = root / git.run_for_text(*SAFE_DIRECTORY_OPTIONS, "rev-parse", "--git-path", "info/exclude")
    rules = list(
        ignore.translate_ancestor_rules(
            _read_global_rules(Path(top_level)) + ignore.read_rules(exclude_file.resolve()), root_parts
        )
    )
    for depth in range(len(root_parts)):
        rules += ignore.translate_ancestor_rules(
            ignore.read_rules(Path(top_level, *root_parts[:depth], ".gitignore")), root_parts[depth:]
        )
    return tracked_paths, rules


def _read_global_rules(directory: Path) -> list[str]:
    """Return the rules of the user's global ignore file, as their git resolves it from `directory`."""
    git = Git(directory, {name: os.environ[name] for name in _CONFIG_LOCATION_VARIABLES if name in os.environ})
    default_path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    configured_path = git.run_for_text(
        *SAFE_DIRECTORY_OPTIONS, "config", "--path", "--get", "core.excludesFile", allowed_exit_codes=(0, 1)
    )
    file = directory / (configured_path or default_path)
    return ignore.read_rules(file.resolve()) if os.access(file, os.R_OK) else []
