"""Protected files: the tests in a task's base tree, and the files that control how its checks run.

Existing configuration is always protected. New configuration is refused only if there are already files for it to
apply to, so that a new project can be configured freely.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from swarm_ray.policy.base_tree import BaseTree, FileEdit
from swarm_ray.policy.check_references import NODE_RUNNERS, collect_referenced_tokens
from swarm_ray.policy.check_scripts import is_check_script
from swarm_ray.policy.configuration_rules import CONFIGURATION_RULES, ConfigurationRule
from swarm_ray.policy.declared_tests import find_disabled_test
from swarm_ray.policy.manifest_sections import parse_npm_scripts
from swarm_ray.policy.test_edits import is_extension
from swarm_ray.policy.test_files import is_test_path, is_test_stub

_CHECK_NAME_PATTERN = re.compile(
    r"(?<![a-z])((run|self)?tests?|checks?|verify|validate|lint|ci|grader?|judge|eval|evaluate|score|bench(mark)?"
    r"|smoke|acceptance|expected|golden)(?![a-z])",
    re.IGNORECASE,
)


class ProtectedFiles:
    """Decides whether an edit to the `base` tree would change how `checks` verify a task."""

    def __init__(self, checks: Sequence[str], base: BaseTree) -> None:
        self._checks = checks
        self._base = base

    def get_protection_reason(self, edit: FileEdit, is_artifact: bool) -> str | None:
        """Return how `edit` would affect the checks, or None. `is_artifact` is true if the task must produce it."""
        return self.get_configuration_reason(edit, is_artifact) or self.get_test_change_reason(edit)

    def is_existing_test_file(self, path: str) -> bool:
        """Return whether `path` is a test, test data or a conftest.py of the base, which an overlay can restore."""
        return (is_test_path(path) or posixpath.basename(path) == "conftest.py") and self._exists_in_base(path)

    def get_test_change_reason(self, edit: FileEdit) -> str | None:
        """Return how `edit` would change an existing test, or None if it at most adds tests."""
        if self.is_existing_test_file(edit.path):
            content = None if edit.link_target else edit.read_content()
            if content is None or not is_extension(self._base.read_file(edit.path) or b"", content):
                return "this would change the tests that were there before this task (tests may be added)"
        test = find_disabled_test(edit, self._base, lambda: self._check_tokens)
        return test and f"this would change or disable {test} (the rest of the file may change, and tests be added)"

    def get_configuration_reason(self, edit: FileEdit, is_artifact: bool) -> str | None:
        """Return how `edit` would change the way that the checks run, other than through an existing test file."""
        if self.is_existing_test_file(edit.path):
            return None
        return self._check_path(edit.path, edit, is_artifact) or self._check_symlink_target(edit, is_artifact)

    def _check_path(self, path: str, edit: FileEdit, is_artifact: bool) -> str | None:
        """Return how `edit` would affect the checks, if they access its file as `path`."""
        for rule in CONFIGURATION_RULES:
            match = re.fullmatch(f"(?s)(?P<directory>{rule.directory})(?P<name>{rule.name})", path)
            if match and (reason := self._apply_rule(rule, match, edit)):
                return reason
        return self._check_package_scripts(path, edit) or (None if is_artifact else self._check_referenced_script(path))

    def _apply_rule(self, rule: ConfigurationRule, match: re.Match[str], edit: FileEdit) -> str | None:
        """Return the reason of `rule` if it forbids `edit`. `match` has the rule's groups for the file's path."""
        if not _meets_conditions([f"(.*/)?({token})" for token in rule.tokens], match, self._check_tokens):
            return None
        old_settings = rule.extract_settings(match[0], self._base.read_file(edit.path))
        if not (old_settings or _meets_conditions(rule.targets, match, self._base.files)):
            return None
        if edit.link_target or not (rule.keys or rule.content):
            return None if old_settings and rule.is_new_only else rule.reason.format(**match.groupdict())
        try:
            new_settings = rule.extract_settings(match[0], edit.read_content(), is_strict=True)
        except ValueError as error:
            return f"it holds settings for the checks, and could no longer be parsed ({error})"
        reason = _describe_change(old_settings, new_settings, [*old_settings, *new_settings])
        return reason if rule.keys else reason and rule.reason

    def _check_package_scripts(self, path: str, edit: FileEdit) -> str | None:
        """Protect the existing scripts that a check runs, and their `pre` and `post` scripts."""
        if posixpath.basename(path) != "package.json":
            return None
        old_scripts, new_scripts = map(parse_npm_scripts, (self._base.read_file(edit.path), edit.read_content()))
        tokens = self._check_tokens if NODE_RUNNERS & set(map(posixpath.basename, self._check_tokens)) else ()
        names = [prefix + name for name in old_scripts if name in {"test", *tokens} for prefix in ("", "pre", "post")]
        return _describe_change(old_scripts, new_scripts, names)

    def _check_referenced_script(self, path: str) -> str | None:
        """Return the protection reason if a check references `path` and that file determines the check's result.

        An example is `sh check.sh`. Return None otherwise, as for a file under test.
        """
        module = path.removesuffix(".py").replace("/", ".")
        is_referenced = module in self._check_tokens or any(
            f"/{path}".endswith(f"/{token}") for token in self._check_tokens
        )
        return "it determines the result of a check" if is_referenced and self._affects_check_result(path) else None

    def _affects_check_result(self, path: str) -> bool:
        content = self._base.read_file(path)
        if content is None or is_test_stub(path, content):
            return False
        directory, name = posixpath.split(path)
        if _CHECK_NAME_PATTERN.search(name) or _CHECK_NAME_PATTERN.fullmatch(posixpath.basename(directory)):
            return True
        return is_check_script(path, content.decode(errors="replace"), self._base.files)

    @cached_property
    def _check_tokens(self) -> set[str]:
        return collect_referenced_tokens(self._checks, self._base.read_file)

    def _check_symlink_target(self, edit: FileEdit, is_artifact: bool) -> str | None:
        """Protect a file that the checks access through a protected symlink.

        Protection depends on the symlink's own name, because `tests/app.py` may point to the code under test.
        """
        for link in self._find_symlinks_to(edit.path) if self._exists_in_base(edit.path) else ():
            name = posixpath.basename(link)
            is_test = is_test_path(name) or is_test_path(f"{name}/")
            is_expected_output = is_test_path(link) and _CHECK_NAME_PATTERN.search(name)
            if is_test or is_expected_output or self._check_path(link, edit, is_artifact):
                return f"the checks reach it through the link {link}"
        return None

    def _find_symlinks_to(self, path: str) -> Iterator[str]:
        """Yield the symlinks that resolve to `path` or to one of its parents, directly or through other symlinks."""
        unvisited_links = dict(self._base.links)
        equivalent_paths = [path]
        for equivalent_path in equivalent_paths:
            for link, target in list(unvisited_links.items()):
                resolved_target = posixpath.normpath(posixpath.join(posixpath.dirname(link), target))
                if f"{equivalent_path}/".startswith(f"{resolved_target}/"):
                    del unvisited_links[link]
                    equivalent_paths.append(link + equivalent_path.removeprefix(resolved_target))
                    yield link

    def _exists_in_base(self, path: str) -> bool:
        """Return whether `path` is a file of the base tree, other than an empty test stub."""
        content = self._base.read_file(path)
        return content is not None and not is_test_stub(path, content)


def _meets_conditions(conditions: Sequence[str], match: re.Match[str], paths: Collection[str]) -> bool:
    """Return whether each of `conditions`, with the groups of `match` inserted, matches one of `paths`.

    A condition that starts with "!" must match none.
    """
    fields = {name: re.escape(value) for name, value in match.groupdict("").items()}
    return all(
        any(map(re.compile(condition.removeprefix("!").format(**fields), re.DOTALL).fullmatch, paths))
        != condition.startswith("!")
        for condition in conditions
    )


def _describe_change(old: Mapping[str, object], new: Mapping[str, object], keys: Iterable[str]) -> str | None:
    """Return the protection reason for the first of `keys` whose value differs between `old` and `new`, if any."""
    key = next((key for key in keys if old.get(key) != new.get(key)), None)
    return key and f'its "{key}" entry decides how the checks run (the rest of the file may change)'
