"""Credentials in the workspace reach no model, no stored record and no report. All values are generated fakes."""

import base64
import os
import random
import string
import subprocess

import pytest

from swarm_ray.api.run import Run
from swarm_ray.policy.secret_fragments import FRAGMENT_LENGTH
from swarm_ray.policy.secret_masking import Secret, SecretMasker
from swarm_ray.policy.secret_rules import find_rule_matches
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.store import RunDirectory
from swarm_ray.workspace import Repo
from swarm_ray.workspace.secret_index import CHUNK_BYTES, find_snapshot_credentials
from tests.agent.test_secrets import dump_git_objects
from tests.helpers import make_model_task, make_write_call, select_turn_reply
from tests.in_process import start_run  # noqa: F401
from tests.scripted import make_tool_call


def generate_token(seed, length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def generate_private_key(seed, label):
    body = base64.encodebytes(random.Random(seed).randbytes(342)).decode()
    return f"-----BEGIN {label} PRIVATE KEY-----\n{{}}-----END {label} PRIVATE KEY-----\n", body


# Each path maps to a template of its content, and the secret to insert.
CREDENTIAL_FILES = {
    "prod.env": ("SERVICE_TOKEN={}\n", generate_token(1, 32)),
    ".npmrc": ("//registry.example.com/:_authToken={}\n", generate_token(2, 36)),
    ".netrc": ("machine example.com login me password {}\n", generate_token(3, 14)),
    "id_rsa": generate_private_key(4, "OPENSSH"),
    "credentials.json": ('{{"client_secret": "{}"}}\n', generate_token(5, 24)),
    ".pypirc": ("[pypi]\npassword = {}\n", generate_token(6, 40)),
    ".git-credentials": ("https://me:{}@example.com\n", generate_token(7, 20)),
    ".aws/credentials": ("[default]\naws_secret_access_key = {}\n", generate_token(8, 40)),
    "infra/prod.tfvars": ('db_password = "{}"\n', generate_token(9, 16)),
}
SOURCE_FILES = {
    "github.py": ('TOKEN = "ghp_{}"\n', generate_token(10, 36)),
    "gitlab.sh": ("deploy --with glpat-{}\n", generate_token(11, 20)),
    "stripe.js": ('const client = stripe("sk_live_{}");\n', generate_token(12, 32)),
    "database.py": ('URL = "postgres://app:{}@db.internal/app"\n', generate_token(13, 20)),
    "signing.txt": generate_private_key(14, "RSA"),
    "maps.html": ('<map key="AIza{}">\n', generate_token(15, 35)),
    "deploy.sh": ("export INTERNAL_TOKEN={}\n", generate_token(16, 32)),
    "aws.py": (
        f'aws_access_key_id = "AKIA{generate_token(17, 16, string.ascii_uppercase)}"\naws_secret_access_key = "{{}}"\n',
        generate_token(18, 40),
    ),
}
API_KEY = generate_token(19, 32)


def list_leaked_paths(files, text):
    """Return the paths in `files` whose secret has `FRAGMENT_LENGTH` consecutive characters in `text`."""
    return [
        path
        for path, (_, secret) in files.items()
        if any(secret[index : index + FRAGMENT_LENGTH] in text for index in range(len(secret) - FRAGMENT_LENGTH + 1))
    ]


def write_files(workspace, files):
    for path, (template, secret) in files.items():
        (workspace / path).parent.mkdir(exist_ok=True)
        (workspace / path).write_text(template.format(secret))


def read_sent_and_stored_text(server, workspace):
    run_files = [path.read_bytes() for path in (workspace / ".swarm/runs").rglob("*") if path.is_file()]
    return f"{[request.body for request in server.requests]}{run_files}"


async def test_planted_credentials_are_not_sent_stored_or_displayed(
    start_run,  # noqa: F811
    start_model_server,
    workspace,
    cold_environ,
    monkeypatch,
):
    files = CREDENTIAL_FILES | SOURCE_FILES | {"run.sh": ("client {}\n", API_KEY)}
    write_files(workspace, files)
    for environ in (cold_environ, os.environ):
        monkeypatch.setitem(environ, "OPENAI_API_KEY", API_KEY)
    calls = [
        make_tool_call("run_command", command="grep -r '' . --exclude=.git"),
        make_tool_call("run_command", command="cut -c1-30 github.py run.sh; sed -n 3p signing.txt"),
        make_tool_call("search", pattern="."),
        make_tool_call("read_file", path="aws.py"),
        make_write_call("run.sh", "set -e\nclient [secret]\n"),
        make_write_call("a.txt", "a"),
    ]
    server = start_model_server(lambda request: select_turn_reply(request, *calls))

    run = await start_run([make_model_task("a") | {"writable_files": ["a.txt", "run.sh"]}], server)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert 'github.py:TOKEN = "[secret]"' in server.requests[1].last
    assert list_leaked_paths(files, read_sent_and_stored_text(server, workspace)) == []
    assert list_leaked_paths(CREDENTIAL_FILES, dump_git_objects(workspace)) == []
    diff = await Run(workspace, RunDirectory(run.live_run.launch_spec.run_directory), {}).diff()
    assert f" client {API_KEY}" in diff
    assert " client [secret]" in Redactor(state, workspace)(diff)


async def test_truncated_exposed_key_is_not_sent_or_committed(start_run, start_model_server, workspace):  # noqa: F811
    files = {".env": ("API_KEY={}\n", API_KEY)}
    write_files(workspace, files)
    command = '. ./.env; echo "assert ${API_KEY:0:12}...${API_KEY: -13} == 1" | tee a.txt'
    server = start_model_server(
        lambda request: select_turn_reply(request, make_tool_call("run_command", command=command))
    )

    run = await start_run([make_model_task("a", expose=".env", max_attempts=1)], server)
    await run.wait_until(lambda: run.state.graph.tasks["a"].claims and run.state.graph.tasks["a"].claims[0].outcome)

    assert "assert [secret]...[secret] == 1" in server.requests[1].last
    assert list_leaked_paths(files, read_sent_and_stored_text(server, workspace) + dump_git_objects(workspace)) == []


async def test_credentials_in_large_file_are_found_across_chunks(workspace):
    key_template, key = SOURCE_FILES["signing.txt"]
    token_template, token = SOURCE_FILES["github.py"]
    padding = "é row\n" * (CHUNK_BYTES // 7 - 20)
    (workspace / "dump.sql").write_text(padding + key_template.format(key) + padding * 2 + token_template.format(token))
    repo = Repo(workspace / ".swarm/git")
    snapshot = await repo.create_snapshot(workspace)

    credentials = find_snapshot_credentials(repo.path, snapshot.commit)

    assert set(credentials) == {*key.split(), f"ghp_{token}"}


async def test_snapshot_keeps_tracked_negated_and_credential_free_files(workspace):
    write_files(workspace, CREDENTIAL_FILES)
    (workspace / ".gitignore").write_text("!id_rsa\n")
    (workspace / ".npmrc").write_text("engine-strict=true\n")
    (workspace / "credentials.py").write_text("password = read_password()\n")
    subprocess.run(["sh", "-ec", "git init -q; git add prod.env"], cwd=workspace, check=True)
    repo = Repo(workspace / ".swarm/git")

    snapshot = await repo.create_snapshot(workspace)

    assert await repo.list_files(snapshot.commit) == [".gitignore", ".npmrc", "credentials.py", "id_rsa", "prod.env"]


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        (f"sk-ant-api03-{API_KEY}", "prefix sk-ant-api03-", "prefix sk-ant-api03-"),
        (f"0123456789{API_KEY}", "digits = 0123456789", "digits = 0123456789"),
        ("correct horse battery staple", "a correct horse", "a correct horse"),
        ("correct horse battery staple", "'correct hors...ry'", "'[secret]ry'"),
        (API_KEY, f"é\udcff {API_KEY[5:15]} {API_KEY[5:14]}", f"é\udcff [secret] {API_KEY[5:14]}"),
    ],
    ids=["vendor prefix", "digit sequence", "passphrase words", "truncated passphrase", "minimum length"],
)
def test_only_distinctive_fragments_are_masked(value, text, expected):
    assert SecretMasker((Secret("KEY", value),)).mask_secrets(text) == expected


def test_rules_ignore_hashes_placeholders_and_identifiers():
    text = (
        f'commit = "{generate_token(20, 40, string.hexdigits[:16])}"\n'
        f'"integrity": "sha512-{generate_token(21, 86)}=="\n'
        'url = "postgres://user:password@localhost/db"\n'
        "token = createSha256Base64UrlEncodedToken(user)\n"
        'TOKEN_HEADER = "X-Amz-Security-Token"\n'
    )

    assert find_rule_matches(text) == []


def test_identifiers_and_addresses_do_not_load_rules(monkeypatch):
    monkeypatch.setattr("swarm_ray.policy.secret_rules._load_scanner", pytest.fail)

    assert find_rule_matches("JSONDecodeError toBeGreaterThanOrEqual <Lock at 0x7f3a2b1c4d50>") == []
