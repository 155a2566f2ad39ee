"""The secret classifier for environment variables and exposed files. It has two confidence levels.

A credential is masked everywhere and is never committed. A possible secret is masked only in output, because it may
be an ordinary setting that source code legitimately repeats.

The rule set in secret_rules.py recognizes vendors' formats. A password has no format, so it is recognized here by the
name of its setting.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from swarm_ray.policy.secret_masking import Secret, mask_values
from swarm_ray.policy.secret_rules import find_rule_matches
from swarm_ray.policy.secret_tokens import consists_of_words

MIN_SECRET_LENGTH = 4
MIN_UNNAMED_SECRET_LENGTH = 8
SECRET_NAME_PATTERN = re.compile(r"(?i)secret|passw|credential|(token|key|pass|auth|dsn)s?(?![a-z])")
_KEY_VALUE_PATTERN = re.compile(r"""\s*(?:export\s+)?["']?([\w./:@-]+?)["']?\s*(?:=|:\s|(?<=["']):)\s*(.+)""")
_TRIVIAL_VALUE_PATTERN = re.compile(
    r"(?i)true|false|none|null|localhost|development|production|127\.0\.0\.1|[\d.]{1,5}|\W*"
)
MIN_CREDENTIAL_LENGTH = 6
MIN_PLAIN_CREDENTIAL_LENGTH = 8
MIN_RANDOM_SEGMENT_COUNT = 5
MAX_KEY_OCCURRENCES = 10
_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(?i)secret|passw|passphrase|credential"
    r"|(?:token|pass|pwd|salt|(?:api|access|private|signing|encryption|master|licen[cs]e|app)[_-]?key)s?(?![a-z])"
)
_PUBLIC_NAME_PATTERN = re.compile(
    r"(?i:public(?![a-z])|publishable|(?:^|[_.-])(?:id|sha\d*|commit|rev|revision|version)$)|Id$"
)
_METADATA_NAME_PATTERN = re.compile(
    r"(?i)(?:ur[il]|endpoint|host|domain|file|path|dir|name|user|prefix|header|field|type|mode|method|backend|provider"
    r"|algorithm|hasher|issuer|audience|scope|region|ttl|timeout|expiry|lifetime|seconds|length|limit|enabled"
    r"|model|(?:cache|sort|partition|routing|foreign)[_-]?key)s?$"
)
_DEFAULT_VALUE_PATTERN = re.compile(
    r"(?:postgres(?:ql)?|mysql|mariadb|mongo|redis|rabbitmq|minio|guest|root|admin|user|pass(?:word)?|secret|token"
    r"|key|api|change|replace|me|this|your|my|here|dev(?:elopment)?|local|test(?:ing)?|example|sample|dummy|fake|demo"
    r"|default|placeholder|insecure|not|a|in|for|prod(?:uction)?|super|sk|x|true|false|none|null|include|[-_. ])*+"
)
_PLACEHOLDER_PATTERN = re.compile(
    r"(?i)(?=[a-z_. -]+$)(?:.*[-_. ])?"
    r"(?:your|(?:change|replace)[-_ ]?(?:me|this|with)|placeholder|dummy|x{4,})(?![a-z])"
)
_NON_CREDENTIAL_PATTERN = re.compile(
    r"(?i:\$\{?[A-Z_]+\}?|<[^>]*>|(?:\.{0,2}|~)(?:/[a-z\d_.-]+)+)|(?:test|admin|pass(?:word)?)+123"
)
_LONG_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9+]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_URL_USERINFO_PATTERN = re.compile(r"://([^/\s:@]*):([^/\s]+)@")
_QUERY_PARAMETER_PATTERN = re.compile(r"[?&;](\w+)=([^&;\s]+)")
_JSON_PAIR_PATTERN = re.compile(r'"([\w.-]+)"\s*:\s*"((?:\\.|[^"\\])*)"')
_QUOTED_STRING_PATTERN = re.compile(r"""(["'])((?:\\.|(?!\1).)*+)\1""")
_PRIVATE_KEY_PATTERN = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.*?)-----END", re.DOTALL)
_PASSWORD_PATTERNS_BY_FILENAME = {
    ".netrc": re.compile(r"\bpassword\s+(\S+)"),
    "_netrc": re.compile(r"\bpassword\s+(\S+)"),
    ".pgpass": re.compile(r"(?m)^(?:[^:\n]*:){4}(.+)"),
}

type KeyValuePairs = Sequence[tuple[str, str]]


class SecretClassification(NamedTuple):
    """The secrets in one source. No value contains a line break."""

    credentials: tuple[Secret, ...]
    possible_secrets: frozenset[str]


def classify_variables(environ: Mapping[str, str], granted_names: Sequence[str]) -> SecretClassification:
    """Classify the variables in `environ`. Only those in `granted_names` can hold credentials."""
    granted_variables = [(name, environ[name]) for name in granted_names if name in environ]
    credentials = [
        *_find_credentials_in_variables(granted_variables),
        *(Secret(name, match) for name, value in granted_variables for match in find_rule_matches(f"{name}={value}")),
    ]
    candidates = find_possible_secrets_in_variables(environ, granted_names)
    return SecretClassification(
        credentials=tuple(dict.fromkeys(credentials)),
        possible_secrets=frozenset(value for value in candidates if "\n" not in value and is_maskable_value(value)),
    )


def classify_file(text: str, path: str) -> SecretClassification:
    """Classify the values in `text`, the content of the exposed file at the workspace-relative `path`."""
    settings = _parse_settings(text)
    public_values = {value for name, value in settings if _is_non_secret_setting(name, value) or _is_placeholder(value)}
    candidates = filter(is_maskable_value, find_possible_secrets_in_file(text))
    return SecretClassification(
        credentials=tuple(dict.fromkeys(_find_credentials_in_file(text, path, settings, public_values))),
        possible_secrets=frozenset(candidates) - public_values,
    )


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether `name` suggests a secret, or `value` is a URL with a password."""
    return bool(SECRET_NAME_PATTERN.search(name) or _URL_USERINFO_PATTERN.search(value))


def find_possible_secrets_in_variables(variables: Mapping[str, str], secret_names: Iterable[str]) -> Iterator[str]:
    """Yield URL passwords, and the values of variables that are in `secret_names` or have a secret-like name."""
    for name, value in variables.items():
        yield from (password for _, password in _URL_USERINFO_PATTERN.findall(value))
        if name in secret_names or (
            SECRET_NAME_PATTERN.search(name) and len(value) >= MIN_UNNAMED_SECRET_LENGTH and value[0] != "/"
        ):
            yield value
            yield from value.splitlines()


def find_possible_secrets_in_file(text: str) -> Iterator[str]:
    """Yield the values of a settings file, or the whole lines of any other file, such as a private key."""
    for line in text.splitlines():
        yield from (password for _, password in _URL_USERINFO_PATTERN.findall(line))
        setting = _KEY_VALUE_PATTERN.fullmatch(line)
        name, value = setting.groups() if setting and setting[2].strip("=") else ("", line)
        quoted_strings = [string for string, colon in re.findall(r'"([^"]*)"(\s*:)?', line) if not colon]
        for variant in (value, value.partition(" #")[0], *quoted_strings):
            candidate = variant.strip().rstrip(",").strip("\"'")
            if len(candidate) >= MIN_UNNAMED_SECRET_LENGTH or SECRET_NAME_PATTERN.search(name):
                yield candidate


def mask_possible_secrets(text: str, secrets: Iterable[str]) -> str:
    """Mask each of `secrets` in `text`, except short or trivial values such as "true"."""
    return mask_values(text, (secret for secret in secrets if secret in text and is_maskable_value(secret)))


def is_maskable_value(value: str) -> bool:
    """Return whether `value` is long and distinctive enough to mask without corrupting unrelated text."""
    return len(value) >= MIN_SECRET_LENGTH and not _TRIVIAL_VALUE_PATTERN.fullmatch(value)


def _find_credentials_in_variables(variables: KeyValuePairs, path: str = "") -> Iterator[Secret]:
    # A password that is also the project's or the user's name appears throughout the source code.
    public_values = {value for name, value in variables if _is_non_secret_setting(name, value)}
    for name, value in variables:
        for credential in dict.fromkeys(_find_credentials_in_value(name, value)):
            if credential not in public_values:
                yield Secret(name, credential, path)


def _find_credentials_in_file(
    text: str, path: str, settings: KeyValuePairs, public_values: set[str]
) -> Iterator[Secret]:
    filename = PurePosixPath(path).name
    # A key that occurs many times is a data column, such as the "token" of a corpus.
    key_counts = Counter(key for key, _ in settings)
    unique_settings = [
        (key, value)
        for key, value in settings
        if key_counts[key] <= MAX_KEY_OCCURRENCES or not consists_of_words(value)
    ]
    named_secrets = list(_find_credentials_in_variables(unique_settings, path))
    yield from named_secrets
    unnamed_values = [*_find_private_key_lines(text), *_find_url_passwords(text), *find_rule_matches(text)]
    if filename in _PASSWORD_PATTERNS_BY_FILENAME:
        unnamed_values += filter(_is_credential_candidate, _PASSWORD_PATTERNS_BY_FILENAME[filename].findall(text))
    elif not settings and len(text.split()) == 1:
        unnamed_values += _find_credentials_in_value(
            "SECRET" if _CREDENTIAL_NAME_PATTERN.search(path) else "VALUE", text.strip()
        )
    excluded_values = {secret.value for secret in named_secrets} | public_values
    yield from (Secret("", value, path) for value in unnamed_values if value not in excluded_values)


def _parse_settings(text: str) -> KeyValuePairs:
    """Return the `key=value`, `key: value` and JSON string pairs in `text`."""
    settings = []
    for line in text.splitlines():
        setting = _KEY_VALUE_PATTERN.fullmatch(line)
        if setting and setting[2].strip("="):
            quoted = _QUOTED_STRING_PATTERN.match(setting[2])
            settings.append((setting[1], quoted[2] if quoted else setting[2].partition(" #")[0].strip()))
        settings += _JSON_PAIR_PATTERN.findall(line)
    return settings


def _find_credentials_in_value(name: str, value: str) -> Iterator[str]:
    """Yield the credentials in the setting `name`: its whole `value`, or parts such as a URL's password."""
    if _is_document(value):
        yield from _find_credentials_in_document(name, value)
        return
    value = value.strip()
    yield from _find_url_passwords(value)
    if _PUBLIC_NAME_PATTERN.search(name) and "secret" not in name.lower():
        return
    if "://" in value or ";" in value:
        for parameter, argument in _QUERY_PARAMETER_PATTERN.findall(value):
            if _is_named_secret(parameter, argument):
                yield argument
    if "://" not in value and _is_named_secret(name, value):
        yield value
    elif name.isupper() or SECRET_NAME_PATTERN.search(name):
        # Under other names, random strings are usually the ids and hashes of a data file.
        random_tokens = [token for token in _LONG_TOKEN_PATTERN.findall(value) if _is_random_token(token)]
        if "://" in value or " " in value or value.startswith("/"):
            yield from random_tokens
        elif random_tokens:
            yield value


def _is_document(value: str) -> bool:
    return bool("\n" in value.strip() or _JSON_PAIR_PATTERN.search(value) or _PRIVATE_KEY_PATTERN.search(value))


def _find_credentials_in_document(name: str, value: str) -> Iterator[str]:
    """Yield the credentials in a `value` that holds a private key or a whole settings file."""
    yield from _find_private_key_lines(value)
    for inner_name, inner_value in _parse_settings(value):
        if not _is_document(inner_value):
            yield from _find_credentials_in_value(inner_name, inner_value)
    if _CREDENTIAL_NAME_PATTERN.search(name):
        yield from re.findall(r"(?m)^[\w+/=-]{16,}(?=\r?$)(?<!-)", value)


def _is_named_secret(name: str, value: str) -> bool:
    """Return whether `name` identifies `value` as a credential."""
    if _METADATA_NAME_PATTERN.search(name) or not _is_credential_candidate(value):
        return False
    if _CREDENTIAL_NAME_PATTERN.search(name):
        return True
    # SORT_KEY=created_at is a setting, and so is a "key" in data. STRIPE_KEY=abc123def is not.
    has_digits = name.isupper() and any(map(str.isdigit, value))
    return bool(SECRET_NAME_PATTERN.search(name)) and (has_digits or not consists_of_words(value))


def _is_non_secret_setting(name: str, value: str) -> bool:
    if _CREDENTIAL_NAME_PATTERN.search(name) or SECRET_NAME_PATTERN.search(name):
        return bool(_METADATA_NAME_PATTERN.search(name)) and consists_of_words(value)
    return consists_of_words(value) and not (
        _URL_USERINFO_PATTERN.search(value) or _QUERY_PARAMETER_PATTERN.search(value)
    )


def _is_random_token(token: str) -> bool:
    return len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", token)) >= MIN_RANDOM_SEGMENT_COUNT and not consists_of_words(
        token
    )


def _is_credential_candidate(value: str) -> bool:
    min_length = MIN_PLAIN_CREDENTIAL_LENGTH if value.isalpha() or value.isdigit() else MIN_CREDENTIAL_LENGTH
    return len(value) >= min_length and not (_is_placeholder(value) or _NON_CREDENTIAL_PATTERN.fullmatch(value))


def _is_placeholder(value: str) -> bool:
    """Return whether `value` matches a placeholder pattern, or consists only of default words such as "admin".

    Default words combined with digits, symbols or mixed case count as a user-defined password.
    """
    normalized_value = value.lower() if value.isupper() or value.istitle() else value
    return bool(_PLACEHOLDER_PATTERN.match(value) or _DEFAULT_VALUE_PATTERN.fullmatch(normalized_value))


def _find_url_passwords(text: str) -> Iterator[str]:
    for user, password in _URL_USERINFO_PATTERN.findall(text):
        if password != user:
            yield from filter(_is_credential_candidate, dict.fromkeys((password, *unquote(password).splitlines())))


def _find_private_key_lines(text: str) -> Iterator[str]:
    for body in _PRIVATE_KEY_PATTERN.findall(text):
        yield from re.findall(r"[A-Za-z0-9+/=]{16,}", body.replace("\\n", "\n"))
