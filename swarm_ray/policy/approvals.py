"""The rules that require user approval for grants, setup commands, and changes to protected files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from swarm_ray.policy.base_tree import BaseTree, FileEdit
from swarm_ray.policy.protected_files import ProtectedFiles
from swarm_ray.policy.write_policy import list_newly_unprotected_files
from swarm_ray.schema.plan import Grants, Task


@dataclass(frozen=True)
class TaskApprovals:
    """What the user must approve for a task that is added or changed after planning."""

    grants: dict[str, object]
    protected_paths: Sequence[str]


def get_requested_grants(owner: Grants) -> dict[str, object]:
    """Return the grants that a task or plan sets, by field name. Each one needs approval."""
    return owner.model_dump(include=set(Grants.model_fields), exclude_defaults=True)


def needs_grant_approval(owner: Grants, allowed_kinds: Collection[str]) -> bool:
    """Return whether a task or plan sets a grant that `allowed_kinds`, the `allow` setting, does not list."""
    return not set(get_requested_grants(owner)) <= set(allowed_kinds)


def needs_setup_approval(setup_commands: Sequence[str], allowed_kinds: Collection[str], *, has_network: bool) -> bool:
    """Return whether `setup_commands` require approval.

    They do not if `has_network` is true or `allowed_kinds` contains "setup_commands".
    """
    return bool(setup_commands) and not has_network and "setup_commands" not in allowed_kinds


def find_task_approvals(
    task: Task,
    shared_checks: tuple[str, ...],
    base: BaseTree,
    previous_task: Task | None = None,
    *,
    is_user_task: bool = True,
) -> TaskApprovals:
    """Return the permissions that `task` has and `previous_task`, its earlier version, lacked.

    A retry cannot change grants, so only a new task reports them. This function blocks while it reads `base`.
    Unless `is_user_task`, source files that contain tests are omitted: an attempt that changes such a test asks then.
    """
    checks = task.verification_commands + shared_checks
    paths = list_newly_unprotected_files(task, previous_task or Task(name=task.name), checks, base)
    if not is_user_task:
        protected_files = ProtectedFiles(checks, base)
        paths = [
            path
            for path in paths
            if protected_files.is_existing_test_file(path)
            or protected_files.get_configuration_reason(FileEdit(path, lambda: b""), is_artifact=False)
        ]
    return TaskApprovals(grants={} if previous_task else get_requested_grants(task), protected_paths=paths)
