"""Finds the commands and files that checks refer to, by static analysis of their text."""

import posixpath
import re
from collections.abc import Callable, Sequence

from swarm_ray.policy.manifest_sections import parse_npm_scripts

MAKEFILE_NAMES = ("GNUmakefile", "makefile", "Makefile")
NODE_RUNNERS = {"npm", "npx", "yarn", "pnpm", "bun"}
_TOKEN_PATTERN = re.compile(r"""[^\s;&|()<>='"`,]+""")
_WORKING_DIRECTORY_PATTERN = re.compile(r"""(?:\bcd|-C|--prefix|--cwd)[ =]+["']?([^\s;&|)"']+)""")

type FileReader = Callable[[str], bytes | None]


def collect_referenced_tokens(checks: Sequence[str], read_file: FileReader) -> set[str]:
    """Return the tokens of `checks`, and of the package scripts, Makefiles and shell scripts that they invoke."""
    working_directories = set(map(posixpath.normpath, _WORKING_DIRECTORY_PATTERN.findall("\n".join(checks)))) - {"."}
    tokens: set[str] = set()
    texts = list(checks)
    visited_labels: set[str] = set()
    while texts:
        tokens |= {posixpath.normpath(token.lstrip("@")) for text in texts for token in _TOKEN_PATTERN.findall(text)}
        sources = _read_referenced_scripts(tokens, working_directories, read_file)
        texts = [text for label, text in sources.items() if label not in visited_labels]
        visited_labels |= sources.keys()
    return tokens


def _read_referenced_scripts(tokens: set[str], working_directories: set[str], read_file: FileReader) -> dict[str, str]:
    """Return the text of each script that `tokens` refer to, keyed by a unique label."""
    programs = {posixpath.basename(token) for token in tokens}
    relative_tokens = [token for token in tokens if not token.startswith(("/", ".."))]
    directories = ["", *(token for token in relative_tokens if token in working_directories)]
    sources = {}
    for directory in directories if programs & NODE_RUNNERS else ():
        for name, body in parse_npm_scripts(read_file(posixpath.join(directory, "package.json"))).items():
            if {name, name.removeprefix("pre"), name.removeprefix("post")} & tokens:
                sources[f"{directory}:{name}"] = body
    names = [token for token in relative_tokens if token.endswith((".sh", ".mk"))]
    names += MAKEFILE_NAMES if "make" in programs else ()
    for path in (posixpath.join(directory, name) for directory in directories for name in names):
        if content := read_file(path):
            sources[path] = content.decode(errors="replace")
    return sources
