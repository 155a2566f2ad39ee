import subprocess
import sys

from tests.sandbox.helpers import require_backend, write_file


def select_backend_in_subprocess(kind, search_path):
    script = f"from swarm_ray.sandbox import select_backend; print(select_backend({kind!r}).name)"
    return subprocess.run(
        [sys.executable, "-c", script], env={"PATH": str(search_path)}, capture_output=True, text=True
    )


def test_landlock_needs_consent_when_bubblewrap_fails(tmp_path):
    require_backend("landlock")
    write_file(tmp_path / "bwrap", "#!/bin/sh\necho no permission >&2; exit 1", 0o755)

    result = select_backend_in_subprocess("auto", tmp_path)

    assert '"has no network"' in result.stderr
    assert "--sandbox landlock" in result.stderr
    assert select_backend_in_subprocess("landlock", tmp_path).stdout == "landlock\n"


def test_missing_backend_error_explains_alternatives(tmp_path):
    error = select_backend_in_subprocess("bubblewrap", tmp_path).stderr
    assert "`bubblewrap` package" in error
    assert "--sandbox none" in error
