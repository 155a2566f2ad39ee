"""Recognizes the files in which tools conventionally store credentials."""

import re

from swarm_ray.policy.secret_detection import classify_file
from swarm_ray.policy.secret_rules import find_rule_matches
from swarm_ray.policy.secret_tokens import consists_of_words

_KEY_STORE_SUFFIXES = (".p12", ".pfx", ".jks", ".keystore", ".kdbx", ".ppk")
_TEMPLATE_PATTERN = re.compile(r"(?i)[._-](?:example|sample|template|dist)(?:\.\w+)?$")
_CREDENTIAL_PATH_PATTERN = re.compile(
    r"""(?ix)(?:^|/)(?:
        [._]netrc | \.(?:npmrc|yarnrc\.yml|pypirc|pgpass|my\.cnf|dockercfg|s3cfg|boto|dev\.vars|env[^/]*)
        | id_(?:rsa|dsa|ecdsa|ed25519)[\w-]* | kubeconfig | \.kube/config | \.docker/config\.json
        | [^/]*\.(?:env|pem|key|p8|tfvars|tfstate)
        | \.?(?:[\w.-]*[._-])?(?:credentials?|secrets?|service[_-]?account)(?:[_-][\w-]*)?
          (?:\.(?:[\w-]+\.)*(?:json|ya?ml|toml|ini|cfg|conf|properties|txt))?
        | (?:auth|token)\.json
    )$"""
)


def is_credential_path(path: str) -> bool:
    """Return whether `path` has the name of a credential file or a key store, and not of a template for one."""
    is_named = path.endswith(_KEY_STORE_SUFFIXES) or _CREDENTIAL_PATH_PATTERN.search(path)
    return bool(is_named) and not _TEMPLATE_PATTERN.search(path)


def contains_credentials(path: str, content: bytes) -> bool:
    """Return whether the file at the credential path `path` has a credential. An .npmrc may have only settings."""
    return path.endswith(_KEY_STORE_SUFFIXES) or bool(
        classify_file(content.decode("utf-8-sig", "replace"), path).credentials
    )


def find_project_credentials(path: str, text: str) -> list[str]:
    """Return the credentials in a project file. Values that consist of words are omitted: code may repeat them."""
    if not is_credential_path(path):
        return find_rule_matches(text)
    return [secret.value for secret in classify_file(text, path).credentials if not consists_of_words(secret.value)]
