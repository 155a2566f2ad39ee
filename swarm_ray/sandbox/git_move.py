"""Making `git mv` of a directory work in an overlay, where `rename` of a lower directory fails with `EXDEV`."""

import re

_GIT_MOVE_PATTERN = re.compile(r"\bgit\s+mv\s")
# `mv` falls back to copying, so moving each source away and back puts it in the upper directory. It cannot move a
# mount point, so a source that contains one is skipped. It is joined into one line, to preserve line numbers.
_GIT_FUNCTION = r"""
git() {
    if [ "$1" = mv ]; then (
        shift;
        while [ $# -gt 1 ]; do
            case $1 in -*) source=./$1;; *) source=${1%/};; esac;
            shift;
            if [ ! -d "$source" ] || [ -L "$source" ]; then continue; fi;
            git ls-files --error-unmatch -- "$source" >/dev/null 2>&1 || continue;
            if sed 's/\\040/ /g' /proc/self/mountinfo | grep -F " $(realpath "$source")/" >/dev/null; then continue; fi;
            mv -T "$source" "$source.swarm-mv" && mv -T "$source.swarm-mv" "$source" || :;
        done
    ); fi;
    command git "$@";
};
""".replace("\n", " ")


def enable_directory_moves(script: str) -> str:
    """Return `script`, preceded by `_GIT_FUNCTION` if it contains `git mv`."""
    return _GIT_FUNCTION + script if _GIT_MOVE_PATTERN.search(script) else script
