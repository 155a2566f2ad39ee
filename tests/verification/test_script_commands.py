import pytest

from swarm_ray.verification.test_reports.script_commands import may_skip_script_commands

FILES = {
    "last.sh": "#!/bin/sh\nset -eu\ncd app\n./generate\nrspec # All modules.\necho done\n",
    "first.sh": "#!/bin/sh\nset -eu\nmvn test\n./lint\n",
    "lenient.sh": "pytest\nrspec\n",
    "settings.gradle": "rootProject.name = 'app'",
    "recursive.sh": "sh recursive.sh\n",
    "gradlew": "#!/bin/sh\nset -e\nlocate_java\nexec java\n",
    "Makefile": "all: test lint\ntest: build\n\t@python manage.py test\nbuild:\n\t./generate\nlint:\n\tmypy\n",
    "web/package.json": '{"scripts": {"test": "npm run unit && eslint", "unit": "karma start"}}',
}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("./first.sh", True),
        ("CI=1 bash first.sh", True),
        ("bash -e lenient.sh", True),
        ("make", True),
        ("make test lint", True),
        ("cd web && npm test", True),
        ("npm --prefix web test", True),
        ("sh recursive.sh", True),
        ("mvn verify", True),
        ("./gradlew check", True),
        ("python scripts/run_pytest.py", True),
        ("node scripts/test.js", True),
        ("tox -e pytest", True),
        ("bundle exec rake test", True),
        ("CI=1 uv run python -m pytest -q || exit 1", False),
        ("bundle exec rspec | tee log", False),
        ("./last.sh", False),
        ("sh lenient.sh", False),
        ("make test", False),
        ("cd web && npm run unit", False),
        ("./gradlew test", False),
    ],
)
def test_commands_after_runner_may_be_skipped(command, expected):
    assert may_skip_script_commands(command, lambda path: FILES.get(path, "").encode()) is expected


def test_gradle_may_skip_subprojects():
    assert may_skip_script_commands("./gradlew test", {"settings.gradle": b"include 'api', 'web'"}.get)
