"""Finds credentials in arbitrary text with Kingfisher's rule set. Scanning is offline: no finding is validated."""

import re
import threading
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from swarm_ray.policy.secret_encodings import find_encoded_spans
from swarm_ray.policy.secret_tokens import consists_of_words

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

MIN_VALUE_LENGTH = 8
_PREFIX_LENGTH = 80
_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9]{12,}|://[^/\s:@]*:[^/\s@]+@")
_MIN_RUN_COUNT = 7
# A camel-case name whose words each have a vowel, or a memory address.
_IDENTIFIER_OR_ADDRESS_PATTERN = re.compile(
    r"(?:[a-z]{2,8}|[A-Z]{2,4})?(?:(?=[AEIOU]|[A-Z][a-z]{,2}[aeiouy])[A-Z][a-z]{1,11}){2,}|0x[0-9a-f]{,16}"
)
_CHARACTER_RUN_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_HEX_PATTERN = re.compile(r"[0-9a-f]+")
_KEY_PREFIX_PATTERN = re.compile(r"(?i)key|token|secret|passw|auth|(?<![a-z])[a-z][a-z\d]{1,7}[_-]$")
_KEY_BODY_PATTERN = re.compile(r"[A-Za-z0-9+/=]{16,}")
_URL_PASSWORD_PATTERN = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# The rule set has no rule for a token in an unknown vendor's format.
_ASSIGNMENT_PATTERN = re.compile(
    r"""(?i:token|secret|password|(?:api|access|secret)[_-]?key)(?:["']?\s{0,3}[:=]\s{0,3}["']|(?<=[A-Z])=|: )"""
    r"""(?P<value>[\w+/-]{16,200}+={0,2})(?![\w(.\[<])""",
    re.ASCII,
)
# Kubernetes and Docker store any password in base64, where it has no recognizable format.
_KUBERNETES_SECRET_PATTERN = re.compile(r"""kind"?: *["']?Secret\b""")
_YAML_DOCUMENT_SEPARATOR_PATTERN = re.compile(r"(?m)^---")
_DATA_MAPPING_PATTERN = re.compile(
    r"""(?m)^( *)(- )?data:[ \t\r]*(?P<block>(?:\n\1(?(2)  ) .*|\n\s*$)+)|\bdata"?: *(?P<flow>\{[^{}]*)"""
)
_BASE64_VALUE_PATTERN = re.compile(r"""(?m)(?::|^) *["']?([A-Za-z0-9+/]{6,}={,2})(?=["']| *(?:[#,\r]|$))(?!["']:)""")
_DOCKER_AUTH_PATTERN = re.compile(r'''"auth": *"([A-Za-z0-9+/]{12,}={,2})"''')
_scanner_lock = threading.Lock()


def find_rule_matches(text: str) -> list[str]:
    """Return the credentials in `text`. A private key yields each line of its body, and a URL only its password.

    An encoded credential is also returned as it appears in `text`.
    Placeholders that consist of words are omitted. Blocks, for several seconds if the rules are not yet compiled.
    """
    values = list(_iter_manifest_values(text))
    if _has_candidate_token(text):
        with _scanner_lock:
            scanner = _load_scanner()
        findings = scanner.scan(text.encode(errors="replace"))
        values += (value for finding in findings if finding.visible for value in _split_finding(finding.secret))
        values += (match["value"] for match in _ASSIGNMENT_PATTERN.finditer(text) if _is_high_entropy(match["value"]))
    values = list(filter(_is_distinctive_value, dict.fromkeys(values)))
    decoded_values = tuple(value for value in values if value not in text)
    encoded_values = (text[start:end] for start, end in find_encoded_spans(text, decoded_values))
    return list(dict.fromkeys((*values, *filter(_is_distinctive_value, encoded_values))))


def _is_distinctive_value(value: str) -> bool:
    return len(value) >= MIN_VALUE_LENGTH and not consists_of_words(value)


def _iter_manifest_values(text: str) -> Iterator[str]:
    """Yield the base64 values of the Kubernetes Secrets and Docker logins in `text`, which is YAML or JSON."""
    yield from _DOCKER_AUTH_PATTERN.findall(text)
    for document in _YAML_DOCUMENT_SEPARATOR_PATTERN.split(text) if "Secret" in text else ():
        if _KUBERNETES_SECRET_PATTERN.search(document):
            for mapping in _DATA_MAPPING_PATTERN.finditer(document):
                values = _BASE64_VALUE_PATTERN.findall(mapping["block"] or mapping["flow"])
                yield from (value for value in values if len(value) % 4 == 0)


def _has_candidate_token(text: str) -> bool:
    """Return whether `text` has a random token other than a bare hash. Without one, the rules need not be loaded."""
    for match in _TOKEN_PATTERN.finditer(text):
        if _HEX_PATTERN.fullmatch(match[0]):
            prefix = text[max(0, match.start() - _PREFIX_LENGTH) : match.start()].rpartition("\n")[2]
            if _KEY_PREFIX_PATTERN.search(prefix):
                return True
        elif not (consists_of_words(match[0]) or _IDENTIFIER_OR_ADDRESS_PATTERN.fullmatch(match[0])):
            return True
    return False


def _is_high_entropy(value: str) -> bool:
    """Return whether `value` has as many separate digit runs and case changes as a random token does."""
    return len(_CHARACTER_RUN_PATTERN.findall(value)) >= max(_MIN_RUN_COUNT, len(value) // 4)


@cache
def _load_scanner() -> Scanner:
    from kingfisher_sdk import Scanner

    return Scanner(base64=True)


def _split_finding(secret: str) -> Iterator[str]:
    if "-----BEGIN" in secret or "\n" in secret:
        yield from _KEY_BODY_PATTERN.findall(secret.replace("\\n", "\n"))
    else:
        yield from _URL_PASSWORD_PATTERN.findall(secret) or [secret]
