import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PYTHON_NAME = "python{}.{}".format(*sys.version_info)
TEST_SELECTION = (
    "guarantees or editable or git_reads or killed_caller or fork_loop or once_per_cache_key or shared_loopback"
    " or own_checkout"
)


def can_run_as_nobody(python):
    try:
        return not subprocess.run([python, "-c", ""], user="nobody", cwd="/", check=False).returncode
    except OSError:
        return False


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_guarantees_hold_for_non_root_user():
    python = next(filter(can_run_as_nobody, (sys.executable, f"/usr/bin/{PYTHON_NAME}")), None)
    if not python:
        pytest.skip(f"needs a {PYTHON_NAME} that any user can run")
    test_directory = Path(__file__).parent
    test_paths = [test_directory, test_directory.parent / "workspace/test_shared_checkouts.py"]
    with tempfile.TemporaryDirectory() as home:
        shutil.chown(home, "nobody")
        python_path = f"{test_directory.parents[1]}:{Path(pytest.__file__).parents[1]}"
        options = [f"-ocache_dir={home}/cache", "-oasyncio_default_fixture_loop_scope=function"]
        result = subprocess.run(
            [python, "-m", "pytest", *test_paths, "-q", *options, "-k", f"({TEST_SELECTION}) and not root"],
            env={"HOME": home, "TMPDIR": home, "PATH": os.environ["PATH"], "PYTHONPATH": python_path},
            cwd=test_directory.parents[1],
            user="nobody",
            group=65534,
            extra_groups=[],
            capture_output=True,
            text=True,
            check=False,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
