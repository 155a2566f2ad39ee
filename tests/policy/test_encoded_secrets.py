import base64
import json
import subprocess
from urllib.parse import quote

import pytest

from swarm_ray.policy.secret_files import find_project_credentials
from swarm_ray.policy.secret_masking import SECRET_MASK, Secret, SecretMasker, find_fragments

PASSWORD = "Xk2/9d@Lq8+1Zp"
MASKER = SecretMasker((Secret("DB_PASSWORD", PASSWORD),), has_grants=True)
ENCODED_PASSWORD = base64.b64encode(PASSWORD.encode()).decode()
ENCODERS = {
    "base64": lambda data: base64.encodebytes(data).decode(),
    "base64url": lambda data: base64.urlsafe_b64encode(data).decode(),
    "hex": lambda data: data.hex(" ").upper(),
    "url": lambda data: quote(data, safe=""),
    "od": lambda data: subprocess.check_output(["od", "-Ax", "-tx1z", "-v"], input=data).decode(),
    "xxd": lambda data: "".join(
        f"{offset:08x}: {data[offset : offset + 16].hex(' ', -2):39}  {data[offset : offset + 16].decode()}\n"
        for offset in range(0, len(data), 16)
    ),
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_encoded_secret_is_masked_at_any_offset(encode):
    for offset in range(60):
        text = encode(f"{'#' * offset}={PASSWORD};".encode())

        masked_text = MASKER.mask_secrets(text)

        assert SECRET_MASK in masked_text, text
        assert masked_text.count("\n") == text.count("\n")


def test_commit_scanner_finds_wrapped_base64_at_any_offset():
    for offset in range(60):
        assert find_fragments(ENCODERS["base64"](f"{'#' * offset}={PASSWORD};".encode()), PASSWORD)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("db.yaml", f"kind: Secret\ndata:\n  user: YWRtaW4=\n  db: {ENCODED_PASSWORD} # Rotated.\ntype: Opaque\n"),
        ("list.yaml", f"items:\n- data:\n    db: '{ENCODED_PASSWORD}'\n  kind: Secret\n"),
        ("db.json", json.dumps({"kind": "Secret", "data": {"db": ENCODED_PASSWORD}})),
        ("docker.json", json.dumps({"auths": {"registry": {"auth": ENCODED_PASSWORD}}})),
        ("values.yaml", "url: " + base64.b64encode(b"postgres://app:Xk29dLq81Zp@db.internal/app").decode()),
    ],
)
def test_encoded_secret_in_project_file_is_masked_and_restored(path, text):
    values = tuple(value for value in find_project_credentials(path, text) if value in text)
    masker = SecretMasker(project_secrets=values)

    masked_text = masker.mask_secrets(text)

    assert SECRET_MASK in masked_text
    assert ENCODED_PASSWORD[:10] not in masked_text
    assert masker.restore_secrets(masked_text, text) == text


def test_decoded_form_of_project_secret_is_masked():
    assert SecretMasker(project_secrets=(ENCODED_PASSWORD,)).mask_secrets(PASSWORD) == SECRET_MASK


def test_config_map_beside_secret_stays_readable():
    text = "kind: Secret\ndata: {}\n---\nkind: ConfigMap\ndata:\n  revision: 9f8e7d6c5b4a\n"

    assert not find_project_credentials("app.yaml", text)
