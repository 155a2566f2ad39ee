"""Finds whether a command may have steps after its test runner, which a failure of that runner would skip."""

import posixpath
import re
from collections.abc import Iterator

from swarm_ray.policy.check_references import MAKEFILE_NAMES, NODE_RUNNERS, FileReader
from swarm_ray.policy.manifest_sections import parse_npm_scripts

_MAX_SCRIPT_DEPTH = 4
_SEPARATOR_PATTERN = re.compile(r"&&|\|\||[;\n]")
_COMMENT_PATTERN = re.compile(r"(?m)(?:^|\s)#.*")
_RUNNER_PATTERN = re.compile(
    r"\b(?:pytest|unittest|tox|nox|jest|vitest|mocha|ctest|rspec|phpunit|bats)\b"
    r"|\b(?:mvnw?|gradlew?|dotnet|mix|swift|manage\.py|django-admin|bazel|sbt|rake|go|cargo|node)\b.*\b(?:test|verify)\b"
)
# A direct call of a program that does nothing after its tests. Any other may have later steps, as Maven and tox do.
_PLAIN_RUNNER_PATTERN = re.compile(
    r"""(?x)
    (?: (?: if | then | else | do | ! | \{ | \w+=\S* | -\S+ | timeout\ \S+ | (?:uv|poetry|pipenv|pdm|coverage)\ run
          | (?:\S*/)?(?:env|exec|time|python[\d.]*|php|bundle|npx|pnpm|yarn|nyc|c8|cross-env|xvfb-run) )\ + )*
    (?:\S*/)?
    (?: pytest | unittest | jest | vitest | mocha | ava | karma | cypress | ctest | rspec | phpunit | pest | bats
      | prove | behave | cucumber | gotestsum | cargo\ nextest | node(?:\ -\S+)*\ --test
      | (?:go|cargo|dotnet|mix|swift|bun|deno|playwright|ng|manage\.py|django-admin|artisan|rails)\ test )
    (?!\S)"""
)
_GRADLE_TEST_PATTERN = re.compile(r"(?:\S*/)?gradlew?(?: -\S+| clean)* test(?: -\S+)*$")
# Shell syntax and commands that verify nothing.
_INERT_COMMAND_PATTERN = re.compile(
    r"(?:(?:then|else|\{) +)?(?:cd|set|export|source|echo|printf|cat|rm|true|exit|trap|fi|done|esac)\b"
    r"|\.\s|\w+=\S*$|\W*$"
)
_EARLY_EXIT_PATTERN = re.compile(r"(?m)(?:\bset|^#!.*) -\w*e|errexit|&&|\bexit\b")
_SHELL_SHEBANG_PATTERN = re.compile(rb"#!.*sh\b")
_TASK_FILE_NAMES = {"make": MAKEFILE_NAMES, "just": ("justfile", "Justfile", ".justfile")}


def may_skip_script_commands(command: str, read_file: FileReader) -> bool:
    """Return whether a failing test may end `command` with other steps left to run.

    That is ruled out only if its shell scripts, package scripts and recipes end in a plain test runner, and cannot
    exit at an earlier runner.
    """
    for commands, can_exit_early in _iter_expansions(command, "", read_file, _MAX_SCRIPT_DEPTH):
        if commands and not _is_plain_runner(commands[-1], read_file):
            return True
        if can_exit_early and any(map(_RUNNER_PATTERN.search, commands[:-1])):
            return True
    return False


def _is_plain_runner(command: str, read_file: FileReader) -> bool:
    if _GRADLE_TEST_PATTERN.match(command):  # In a build with subprojects, one failure skips the others.
        settings = read_file("settings.gradle") or read_file("settings.gradle.kts") or b"include"
        return b"include" not in settings
    return bool(_PLAIN_RUNNER_PATTERN.match(command))


def _iter_expansions(text: str, directory: str, read_file: FileReader, depth: int) -> Iterator[tuple[list[str], bool]]:
    """Yield, for each command in `text`, the commands that it expands to, and whether they can exit early."""
    for part in _SEPARATOR_PATTERN.split(_COMMENT_PATTERN.sub("", text.replace("\\\n", " "))):
        command = part.replace("$(MAKE)", "make").strip(" \t\r()@")
        words = [word.strip("\"'") for word in command.split()]
        if words[:1] == ["cd"] and "$" not in command:
            directory = posixpath.normpath(posixpath.join(directory, words[-1]))
        if _INERT_COMMAND_PATTERN.match(command):
            continue
        script = _read_script(words, directory, read_file) if depth else ""
        if not script:
            yield [command], False
            continue
        expansions = list(_iter_expansions(script, directory, read_file, depth - 1))
        has_early_exit = "-e" in words or _EARLY_EXIT_PATTERN.search(script)
        yield (
            [text for commands, _ in expansions for text in commands],
            bool(has_early_exit) or any(can_exit_early for _, can_exit_early in expansions),
        )


def _read_script(words: list[str], directory: str, read_file: FileReader) -> str:
    """Return the shell code that the command `words` runs from the project's files, or "" if there is none."""

    def read_relative_file(name: str) -> bytes:
        path = posixpath.normpath(posixpath.join(directory, name))
        return b"" if path.startswith(("/", "..")) else read_file(path) or b""

    program, *arguments = [word for word in words if "=" not in word and word not in ("env", "exec")] or [""]
    if arguments[:1] in (["-C"], ["--prefix"], ["--cwd"]) and arguments[1:]:
        directory = posixpath.join(directory, arguments[1])
        arguments = arguments[2:]
    arguments = [word for word in arguments if not word.startswith("-")]
    if program in NODE_RUNNERS - {"npx"}:
        scripts = parse_npm_scripts(read_relative_file("package.json"))
        name = next((word for word in arguments if word != "run"), "")
        return " && ".join(scripts[key] for key in (f"pre{name}", name, f"post{name}") if key in scripts)
    if program in _TASK_FILE_NAMES:
        contents = map(read_relative_file, _TASK_FILE_NAMES[program])
        return " && ".join(_iter_recipes(next(filter(None, contents), b"").decode(errors="replace"), arguments))
    if program in ("sh", "bash") and arguments:
        return read_relative_file(arguments[0]).decode(errors="replace")
    content = read_relative_file(program) if "/" in program and not program.endswith(("gradlew", "mvnw")) else b""
    return content.decode(errors="replace") if _SHELL_SHEBANG_PATTERN.match(content) else ""


def _iter_recipes(makefile: str, targets: list[str]) -> Iterator[str]:
    """Yield the recipes of `targets`, or of the first target, each after those of its prerequisites."""
    rules = {
        target: (prerequisites.split(), recipe)
        for target, prerequisites, recipe in re.findall(r"(?m)^(\w[\w/.-]*) *:(?!=)(.*)((?:\n+[ \t].*)*)", makefile)
    }
    pending_items = [(target, "") for target in reversed(targets or list(rules)[:1])]
    while pending_items:
        target, recipe = pending_items.pop()
        if target in rules:
            prerequisites, recipe = rules.pop(target)
            pending_items += [("", recipe), *((name, "") for name in reversed(prerequisites))]
        elif recipe:
            yield f"{recipe}\nset -e"
