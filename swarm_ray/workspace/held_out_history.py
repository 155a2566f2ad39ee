"""Searches the user's git history for held-out text, which decides whether checkouts may show that history."""

import os
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from swarm_ray.utils.path_patterns import is_path_in_scope
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.git import Git, GitError
from swarm_ray.workspace.held_out_files import MIN_COPY_BYTES, read_commit_files, split_distinct_lines
from swarm_ray.workspace.history import MAX_COMMIT_COUNT
from swarm_ray.workspace.snapshot import Snapshot
from swarm_ray.workspace.user_repository import UserRepository, open_user_repository

MIN_LINE_BYTES = 8  # A shorter line matches by coincidence.
_PATCH_PREFIX_CHARACTERS = b"+- \t"


@wrap_in_thread
def can_show_history(
    git: Git,
    *,
    workspace: Path,
    snapshot: Snapshot,
    held_out_commit: str,
    commands: Sequence[str],
    withheld_patterns: Sequence[str],
) -> bool:
    """Return whether the history of `snapshot` reveals nothing that is held out.

    It must have no file of `held_out_commit`, and no path that matches `withheld_patterns`. Its files and messages may
    have a line of those files or of `commands` only if `snapshot` has that text too. The result is also False if the
    history is unreadable, or has more than `MAX_COMMIT_COUNT` commits.
    """
    files = read_commit_files(git, held_out_commit).values()
    blob_ids = {blob.id for blob, content in files if len(content) >= MIN_COPY_BYTES}
    file_lines = _list_searchable_lines(content for _, content in files)
    try:
        with open_user_repository(workspace, snapshot.user_head_commit) as repository:
            if len(repository.list_commits(MAX_COMMIT_COUNT + 1)) > MAX_COMMIT_COUNT:
                return False
            if _has_withheld_file(repository, withheld_patterns, blob_ids):
                return False
            matches = _search_history(repository, file_lines, _list_searchable_lines(map(os.fsencode, commands)))
    except GitError:
        return False
    if not matches:
        return True
    output = git.run(
        "grep", "-ahoF", "-f", "-", snapshot.commit, "--", stdin=b"\n".join(matches), allowed_exit_codes=(0, 1)
    )
    readable_text = b"\n".join(set(output.splitlines()))
    return all(match in readable_text for match in matches)


def _list_searchable_lines(contents: Iterable[bytes]) -> set[bytes]:
    lines = (line.lstrip(_PATCH_PREFIX_CHARACTERS) for content in contents for line in split_distinct_lines(content))
    return {line for line in lines if len(line) >= MIN_LINE_BYTES}


def _has_withheld_file(repository: UserRepository, patterns: Sequence[str], blob_ids: set[str]) -> bool:
    """Return whether a commit has a path that matches `patterns`, or a file that is one of `blob_ids`."""
    records = repository.git.run_for_records(*_build_diff_log_arguments(repository, "--raw", "--no-abbrev", "-z"))
    return any(
        is_path_in_scope(patterns, record) or not blob_ids.isdisjoint(record.split()) for record in set(records) - {""}
    )


def _search_history(repository: UserRepository, file_lines: set[bytes], command_lines: Collection[bytes]) -> set[bytes]:
    """Return the given lines that a message or a patch has. In a patch, one of `file_lines` must be a whole line."""
    messages = repository.git.run("log", "--format=%B", repository.head, "--")
    matches = {line for line in (*file_lines, *command_lines) if line in messages}
    with tempfile.TemporaryFile() as patches:
        arguments = _build_diff_log_arguments(repository, "--patch", "--unified=0")
        if repository.git.run_unchecked(*arguments, stdout=patches).returncode:
            raise GitError("The repository lacks some files of its history.")
        patches.seek(0)
        for patch_line in patches:
            if (line := patch_line.lstrip(_PATCH_PREFIX_CHARACTERS).rstrip()) in file_lines:
                matches.add(line)
            matches.update(command_line for command_line in command_lines if command_line in line)
    return matches


def _build_diff_log_arguments(repository: UserRepository, *options: str) -> list[str]:
    """Return the arguments that log every commit's changes to the workspace, with paths relative to it."""
    diff_options = ["--format=", "--root", "-c", "--no-renames", "--full-history", *options]
    if not repository.prefix:
        return ["log", *diff_options, repository.head, "--"]
    return ["log", *diff_options, f"--relative={repository.prefix}", repository.head, "--", repository.prefix]
