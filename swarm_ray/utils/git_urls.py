"""Recognizing the URL of a git remote."""

import re

_GIT_URL_PATTERN = re.compile(r"(https?|ssh|git|file)://\S+|\w[\w.-]*@[\w.-]+:\S+")


def is_git_url(text: str) -> bool:
    """Return whether `text` is a URL with a scheme that git supports, or has the form `user@host:path`."""
    return _GIT_URL_PATTERN.fullmatch(text) is not None
