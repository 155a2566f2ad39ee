"""Branches in the user's own repository: writing a run's commits to one, and reading one back into the store.

Only `open_user_git` applies the user's git configuration: a branch must store line endings and LFS files as the
user's own commits would. Hooks never run.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.path_patterns import is_path_in_scope
from swarm_ray.utils.text import replace_surrogates
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace import ignore
from swarm_ray.workspace.git import COMMITTER_EMAIL, COMMITTER_NAME, SUBMODULE_MODE, Delta, Git
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.snapshot import Snapshot

_CONFIG_OVERRIDES = {"core.splitIndex": "false", "core.sparseCheckout": "false", "core.safecrlf": "false"}
# The other GIT_* variables could select another repository or index, as they do inside a hook.
_INHERITED_GIT_PREFIXES = (
    "GIT_AUTHOR_",
    "GIT_COMMITTER_",
    "GIT_CONFIG_",
    "GIT_SSH",
    "GIT_SSL_",
    "GIT_HTTP_",
    "GIT_ASKPASS",
    "GIT_PROXY_",
)
_UNATTENDED_ENV = {"GIT_TERMINAL_PROMPT": "0", "GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "120"}
_UNCOMMITTED_WORK_SUBJECT = "Keep the uncommitted work that the run started from"
REPORT_COMMIT_SUBJECT = "Add the run's reports"
RUN_ID_TRAILER = "Swarm-Run"


@dataclass(frozen=True)
class BranchBase:
    """The start of a branch: `user_commit` in the user's repository, or "", and `store_commit` in the store.

    Unless `is_committed`, their differences are the user's uncommitted work, which is dated `timestamp`.
    `task_file` is omitted from that work if it is untracked. Files that match `withheld_patterns` keep the version
    of `user_commit`.
    """

    user_commit: str
    store_commit: str
    is_committed: bool = False
    task_file: str = ""
    timestamp: float = 0
    withheld_patterns: tuple[str, ...] = ()


class BranchCommit(NamedTuple):
    """A commit in the store, with the message and the Unix time of its copy on a branch."""

    store_commit: str
    message: str
    timestamp: float


def open_user_git(workspace: Path, environ: Mapping[str, str]) -> Git:
    """Return a `Git` instance with the user's configuration, and a default identity if none is configured.

    `environ` overrides the process's environment. Raises `SwarmError` if `workspace` is not in a repository.
    """
    env = {
        name: value
        for name, value in {**_UNATTENDED_ENV, **os.environ, **environ}.items()
        if not name.startswith("GIT_") or name.startswith((*_INHERITED_GIT_PREFIXES, *_UNATTENDED_ENV))
    }
    # `core.hooksPath` does not disable the hooks that are defined in the configuration.
    hook_keys = Git(workspace, env).run_for_records(
        "config", "-z", "--name-only", "--get-regexp", r"^hook\..+\.(command|event)$", allowed_exit_codes=(0, 1, 128)
    )
    overrides = _CONFIG_OVERRIDES | {f"{key.rpartition('.')[0]}.enabled": "false" for key in hook_keys}
    for index, (key, value) in enumerate(overrides.items(), int(env.get("GIT_CONFIG_COUNT") or 0)):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value, "GIT_CONFIG_COUNT": str(index + 1)}
    git = Git(workspace, env)
    if git.run_unchecked("rev-parse", "--show-toplevel").returncode:
        raise SwarmError(f"{workspace} is not in a git repository, so it can have no branch. Use --deliver apply.")
    for party in ("AUTHOR", "COMMITTER"):
        if git.run_unchecked("var", f"GIT_{party}_IDENT").returncode:
            git = git.with_env(**{f"GIT_{party}_NAME": COMMITTER_NAME, f"GIT_{party}_EMAIL": COMMITTER_EMAIL})
    return git


def validate_branch_name(user_git: Git, name: str) -> None:
    """Raise `SwarmError` if git does not accept `name` for a branch."""
    is_reserved = name in ("HEAD", "@") or name.startswith("-") or "\0" in name
    if is_reserved or user_git.run_unchecked("check-ref-format", f"refs/heads/{name}").returncode:
        raise SwarmError(f'"{name}" cannot be the name of a git branch. Choose another.')


def reject_existing_branch(user_git: Git, name: str) -> None:
    """Raise `SwarmError` if the branch `name` exists, or one whose name is a directory prefix of it or extends it."""
    for existing_name in user_git.run_for_text("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split():
        if f"{existing_name}/".startswith(f"{name}/") or name.startswith(f"{existing_name}/"):
            raise SwarmError(
                f'The branch "{existing_name}" already exists in {user_git.cwd}. Choose another name with --branch.'
            )


def get_branch_tip(user_git: Git, name: str) -> str:
    """Return the commit of the local branch `name`, or "" if there is no such branch."""
    return _resolve_revision(user_git, f"refs/heads/{name}")


def get_current_branch(user_git: Git) -> str:
    """Return the name of the checked-out branch, or "" if HEAD is detached."""
    return user_git.run_for_text("branch", "--show-current")


def is_ancestor(user_git: Git, ancestor: str, descendant: str) -> bool:
    """Return whether the commit `descendant` contains the commit `ancestor`. A missing commit gives False."""
    return not user_git.run_unchecked("merge-base", "--is-ancestor", ancestor, descendant).returncode


@wrap_in_thread
def write_commits(repo: Repo, user_git: Git, base: BranchBase, commits: Sequence[BranchCommit] = ()) -> str:
    """Copy the uncommitted work of `base`, then `commits`, to the user's repository, and return the last commit.

    No ref changes, and a repeated call returns the same id. A commit that changes nothing is omitted.
    Raises `SwarmError` if the base commit no longer exists, or if a commit changes a submodule.
    """
    tip = base.user_commit
    if tip and not _resolve_revision(user_git, f"{tip}^{{commit}}"):
        raise SwarmError(
            f"The commit that the run started from, {tip}, is gone from {user_git.cwd}. Use --deliver apply."
        )
    tree_entries = [
        record.split("\t", 1) for record in (user_git.run_for_records("ls-tree", "-r", "-z", tip) if tip else [])
    ]
    submodules = tuple(f"{path}/" for header, path in tree_entries if header.startswith(SUBMODULE_MODE))
    tip_tree = _resolve_revision(user_git, f"{tip}^{{tree}}") if tip else user_git.run_for_text("mktree")
    with _open_shared_work_tree(repo, user_git) as (store_git, target_git, prefix):
        target_git.run("read-tree", tip or "--empty")
        store_git.run("read-tree", "--reset", "-u", base.store_commit)  # A clean filter can read any file.
        store_git.run("read-tree", "--empty")  # A small index keeps `_check_out_deltas` fast.

        def write_tree(removed_paths: set[str], written_paths: set[str]) -> str:
            _remove_index_entries(target_git, [prefix + path for path in removed_paths])
            target_git.add_paths([prefix + path for path in sorted(written_paths)])
            return target_git.run_for_text("write-tree")

        if not base.is_committed:
            index_records = user_git.run_for_records("ls-files", "-z", "-t")
            tracked_paths = {path for header, path in tree_entries if not header.startswith(SUBMODULE_MODE)}
            checked_out_paths = tracked_paths - {record[2:] for record in index_records if record.startswith("S ")}
            paths = {path for path in repo.git.list_files(base.store_commit) if not path.startswith(submodules)}
            paths -= {base.task_file} - tracked_paths
            removed_paths = {
                path for path in checked_out_paths - paths if not is_path_in_scope(base.withheld_patterns, path)
            }
            if (tree := write_tree(removed_paths, paths)) != tip_tree:
                tip = _find_later_commit(user_git, tip, tree) or _commit_tree(
                    user_git, tree, tip, _UNCOMMITTED_WORK_SUBJECT, base.timestamp
                )
                tip_tree = tree
        parent = base.store_commit
        for commit in commits:
            deltas = repo.git.diff_trees(parent, commit.store_commit)
            if submodule_path := next((path for path in deltas if path.startswith(submodules)), None):
                raise SwarmError(
                    f"The run changed {submodule_path} in a submodule, which a branch cannot hold. Use --deliver apply."
                )
            _check_out_deltas(store_git, deltas)
            deleted_paths = {path for path, delta in deltas.items() if delta.new is None}
            if (tree := write_tree(deleted_paths, deltas.keys() - deleted_paths)) != tip_tree:
                tip = _commit_tree(user_git, tree, tip, commit.message, commit.timestamp)
            parent, tip_tree = commit.store_commit, tree
    return tip


def update_branch(user_git: Git, name: str, commit: str, *, allow_existing: bool) -> None:
    """Create the branch `name` at `commit` or, with `allow_existing`, fast-forward it unless it contains `commit`.

    Raises `SwarmError` if the branch cannot be created, or has diverged.
    """
    old_tip = get_branch_tip(user_git, name)
    if old_tip == commit or (allow_existing and old_tip and is_ancestor(user_git, commit, old_tip)):
        return
    if not (old_tip and allow_existing):
        reject_existing_branch(user_git, name)
    elif not is_ancestor(user_git, old_tip, commit):
        raise SwarmError(
            f'The branch "{name}" has new commits that the checks did not cover. Choose another name with --branch.'
        )
    ref = f"refs/heads/{name}"
    if old_tip and (work_tree := user_git.run_for_text("for-each-ref", "--format=%(worktreepath)", ref)):
        # Moving only the ref would leave an index that reverts the new commits.
        Git(Path(work_tree), user_git.env).run("merge", "--ff-only", "--no-autostash", "--no-overwrite-ignore", commit)
    else:
        user_git.run("update-ref", ref, commit, old_tip)


def list_uncommitted_paths(user_git: Git, tip: str, published_commit: str = "") -> list[str]:
    """Return the paths of the uncommitted work that `write_commits` added to the unpublished history of `tip`."""
    paths = user_git.run_for_records(
        *("log", "-z", "--format=", "--name-only", "--no-renames", "--no-show-signature", "--root", "--ignore-missing"),
        *(f"--grep=^{_UNCOMMITTED_WORK_SUBJECT}$", "--basic-regexp", tip, "--not", "--remotes"),
        *filter(None, [published_commit]),
        "--",
    )
    return sorted(set(filter(None, paths)))


def list_unpushed_commits(user_git: Git, tip: str, remote_name: str, remote_tips: Iterable[str]) -> list[str]:
    """Return the id and subject of each of the user's own commits in the history of `tip` that a remote lacks.

    The remote `remote_name` is known to have `remote_tips` and its remote-tracking branches.
    """
    generated_lines = (_UNCOMMITTED_WORK_SUBJECT, REPORT_COMMIT_SUBJECT, f"{RUN_ID_TRAILER}: .*")
    return user_git.run_for_records(
        *("log", "-z", "--format=%h %s", "--no-show-signature", "--ignore-missing", "--basic-regexp", "--invert-grep"),
        *(f"--grep=^{line}$" for line in generated_lines),
        *(tip, "--not", f"--remotes={remote_name}", *remote_tips, "--"),
    )


@wrap_in_thread
def import_branch(repo: Repo, user_git: Git, delivered: BranchBase, tip: str, ignore_rules: str) -> Snapshot:
    """Return a snapshot of the user's commit `tip`, given the `delivered` pair of commits that hold the same files.

    The snapshot's rules are `ignore_rules` followed by those of its own `.gitignore` files.
    """
    records = user_git.run_for_records("diff-tree", "-r", "-z", "--relative", delivered.user_commit, tip, "--")
    new_modes = {path: header.split()[1] for header, path in zip(records[::2], records[1::2], strict=True)}
    written_paths = [path for path, mode in new_modes.items() if int(mode) and mode != SUBMODULE_MODE]
    with _open_shared_work_tree(repo, user_git) as (store_git, source_git, prefix):
        source_git.run("read-tree", tip)
        source_git.run_for_records("checkout-index", "-z", "--stdin", stdin=(prefix + path for path in written_paths))
        store_git.run("read-tree", delivered.store_commit)
        _remove_index_entries(store_git, list(new_modes))
        store_git.add_paths(written_paths)
        commit = repo.git.commit_tree(store_git.run_for_text("write-tree"), "Snapshot")
        ignore_paths = [path for path in repo.git.list_files(commit) if f"/{path}".endswith("/.gitignore")]
        store_git.run_for_records("checkout-index", "-f", "-z", "--stdin", stdin=ignore_paths)
        rules = ignore_rules.splitlines()
        for path in sorted(ignore_paths, key=len):
            rules += ignore.translate_subdirectory_rules(
                ignore.read_rules(store_git.cwd / path), path.removesuffix(".gitignore")
            )
    # The last occurrence of a repeated rule decides, so only that one is kept.
    rules = list(dict.fromkeys(reversed([*rules, *ignore.MANDATORY_RULES])))[::-1]
    return Snapshot(commit, replace_surrogates("\n".join([*rules, ""])), tip)


@contextmanager
def _open_shared_work_tree(repo: Repo, user_git: Git) -> Iterator[tuple[Git, Git, str]]:
    """Yield the store and the user's repository on one temporary work tree, and the workspace's prefix in it."""
    prefix = user_git.run_for_text("rev-parse", "--show-prefix")
    user_git = user_git.with_env(GIT_DIR=user_git.run_for_text("rev-parse", "--absolute-git-dir"))
    with tempfile.TemporaryDirectory(dir=repo.git.cwd) as temporary_directory:
        work_tree = Path(temporary_directory, "tree")
        (work_tree / prefix).mkdir(parents=True)
        yield (
            repo.git.with_work_tree(work_tree / prefix, Path(temporary_directory, "store.index")),
            user_git.with_work_tree(work_tree, Path(temporary_directory, "user.index")),
            prefix,
        )


def _check_out_deltas(store_git: Git, deltas: Mapping[str, Delta]) -> None:
    """Apply `deltas` to the work tree, in a time that does not depend on the number of its other files."""
    new_blobs = {path: delta.new for path, delta in deltas.items() if delta.new}
    for path in deltas.keys() - new_blobs.keys():
        (store_git.cwd / path).unlink(missing_ok=True)
    store_git.stage_blobs(new_blobs)
    store_git.run_for_records("checkout-index", "-f", "-z", "--stdin", stdin=new_blobs)


def _remove_index_entries(git: Git, paths: list[str]) -> None:
    if paths:
        git.run_for_records("update-index", "--force-remove", "-z", "--stdin", stdin=paths)


def _commit_tree(user_git: Git, tree: str, parent: str, message: str, timestamp: float) -> str:
    date = f"@{timestamp:.0f} +0000"
    dated_git = user_git.with_env(GIT_AUTHOR_DATE=date, GIT_COMMITTER_DATE=date)
    return dated_git.commit_tree(tree, message, *filter(None, [parent]))


def _find_later_commit(user_git: Git, head: str, tree: str) -> str:
    """Return the user's own commit of `tree` made after `head`, or "" if there is none."""
    exclusions = [f"^{head}"] if head else []
    output = user_git.run_for_text("rev-list", "--ignore-missing", "--format=%T %H", "HEAD", *exclusions, "--")
    return next((line.split()[1] for line in output.splitlines() if line.startswith(tree)), "")


def _resolve_revision(git: Git, revision: str) -> str:
    """Return the object id of `revision`, or "" if it does not exist."""
    return git.run_for_text("rev-parse", "--quiet", "--verify", revision, allowed_exit_codes=(0, 1))
