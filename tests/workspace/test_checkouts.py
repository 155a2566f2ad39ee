import asyncio
import random
import subprocess
import sys
import threading

import pytest

from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace import FileOperations, shared_tree, tree_cleanup

INITIAL_FILES = {"app.py": "1\n", "pkg/a.py": "a\n", "pkg/deep/b.py": "b\n", ".gitignore": "*.local\ndist/\n"}
DESTRUCTIVE_COMMANDS = [
    "echo 2 > app.py; rm -r pkg/deep; touch x.local; mkdir -p empty/er dist; touch dist/a",
    "git init -q pkg; git init -q new; touch new/a; mkfifo pkg/pipe .gitattributes",
    "rm -r pkg; ln -s ../../../../../outside pkg; rm app.py; mkdir app.py; touch app.py/x",
    "rm .git; git init -q; git config core.bare true; chmod +x app.py; chmod 0 pkg/a.py pkg/deep",
    "rm app.py; mkfifo app.py; ln -s ../../../../../outside .venv",
    "cp -p app.py t; echo 7 > app.py; touch -r t app.py; git update-index --assume-unchanged app.py",
]


@pytest.fixture(autouse=True, params=["uncached directories", "cached directories", "shared tree"])
def checkout_mode(request, monkeypatch):
    if request.param == "cached directories":
        monkeypatch.setattr(tree_cleanup, "TIMESTAMP_RESOLUTION_NS", 12_000_000)
    if request.param == "shared tree":
        monkeypatch.setattr(shared_tree, "MAX_COPIED_TREE_BYTES", 0)
    return request.param


async def test_destructive_commands_affect_neither_next_use_nor_outside_files(project, tmp_path):
    project.write_files({"outside/a.py": "mine"}, tmp_path)
    base = await project.take_snapshot(INITIAL_FILES)
    for command in DESTRUCTIVE_COMMANDS:
        for should_commit in (False, True):
            async with project.pool.acquire_checkout(base) as checkout:
                assert project.read_tree(checkout.path) == project.read_tree()
                project.run_shell(command, checkout.path)
                if should_commit:
                    result = await checkout.commit_changes(base, project.create_write_policy(), "work")
                    assert sorted(project.read_tree(checkout.path)) == await project.repo.list_files(result.commit)
                    assert project.run_shell("git ls-files --others", checkout.path) == ""
    assert result.changed_paths == ("app.py", "t")
    assert project.read_tree(tmp_path / "outside") == {"a.py": (b"mine", False)}


async def test_checkout_matches_each_commit_in_random_sequence(project):
    rng = random.Random(3)
    trees_by_commit = {await project.take_snapshot(INITIAL_FILES): project.read_tree()}
    for step in range(20):
        base = rng.choice(list(trees_by_commit))
        async with project.pool.acquire_checkout(base) as checkout:
            assert project.read_tree(checkout.path) == trees_by_commit[base]
            name = rng.choice(["pkg", "app.py", "x"])
            create_command = rng.choice(
                [f"echo {step} > {name}", f"mkdir -p {name}/deep; echo {step} > {name}/deep/b.py"]
            )
            project.run_shell(
                f"rm -rf {name}; " + rng.choice([create_command, create_command, f"ln -s .gitignore {name}", "true"]),
                checkout.path,
            )
            expected = project.read_tree(checkout.path)
            trees_by_commit[(await checkout.commit_changes(base, project.create_write_policy(), "step")).commit] = (
                expected
            )


async def test_ignored_file_is_removed_even_if_task_edits_gitignore(project):
    base = await project.take_snapshot(INITIAL_FILES)
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell(
            ": > .gitignore; echo 1 > config.local; echo new.py > pkg/.gitignore; touch pkg/new.py", checkout.path
        )
        result = await checkout.commit_changes(base, project.create_write_policy(), "work")
        assert not (checkout.path / "config.local").exists()
    assert result.changed_paths == (".gitignore", "pkg/.gitignore", "pkg/new.py")
    assert result.excluded_paths == ("config.local",)


async def test_git_commands_are_isolated_between_checkouts(project):
    base = await project.take_snapshot(INITIAL_FILES)
    async with (
        project.pool.acquire_checkout(base) as first_checkout,
        project.pool.acquire_checkout(base) as second_checkout,
    ):
        project.run_shell("echo 2 > app.py; git stash -q; echo 3 > app.py; git commit -qam mine", first_checkout.path)
        assert (
            project.run_shell("git stash list; git reset -q --hard; git log --format=%s", second_checkout.path)
            == "Snapshot\n"
        )
        assert (await first_checkout.commit_changes(base, project.create_write_policy(), "work")).changed_paths == (
            "app.py",
        )
        assert (await second_checkout.commit_changes(base, project.create_write_policy(), "idle")).commit == base


@pytest.mark.parametrize("scope", [None, ["."]])
async def test_generated_files_are_excluded_and_explicit_writes_committed(project, scope):
    base = await project.take_snapshot(INITIAL_FILES | {"mine.db": "rows"})
    write_policy = project.create_write_policy(writable_files=scope, expected_artifacts=["dist", "result.db", "pkg/"])
    async with project.pool.acquire_checkout(base) as checkout:
        FileOperations(checkout.path, project.directory, write_policy).write_file("sample.log", "line")
        project.run_shell(
            "mkdir -p dist pkg/__pycache__ .venv fixtures env; ln -s /usr node_modules; echo more >> mine.db;"
            "touch data.db server.log result.db dist/a.js pkg/__pycache__/a.pyc fixtures/a.db env/pyvenv.cfg env/a",
            checkout.path,
        )
        result = await checkout.commit_changes(base, write_policy, "work")
        assert (checkout.path / "mine.db").read_text() == "rows"
    assert result.changed_paths == ("dist/a.js", "fixtures/a.db", "result.db", "sample.log")
    assert result.excluded_paths == ("data.db", "mine.db", "server.log")
    assert result.violations == ()


BUILD_FUNCTION = r"build() { printf '\177ELF%s' $2 > $1; chmod +x $1; }; "


async def test_compiled_files_are_excluded_unless_plan_names_them(project):
    project.run_shell(BUILD_FUNCTION + "mkdir src; build unit old; build src/vendored theirs")
    await project.take_snapshot()
    output_paths = "unit src/unit examples/demo fixtures/sample named lib/a.so artifact checked"
    result = await project.run_attempt(
        BUILD_FUNCTION
        + f"mkdir examples fixtures lib; for f in {output_paths}; do build $f new; done; mv src/vendored src/moved;"
        "echo '!<arch>' > src/libz.a; echo true > run; chmod +x run",
        also_writable=["src/", "named", "lib/*.so"],
        expected_artifacts=["artifact"],
        verification_commands=["./checked src"],
    )
    assert result.excluded_paths == ("examples/demo", "src/libz.a", "src/unit", "unit")
    assert (
        " ".join(result.changed_paths) == "artifact checked fixtures/sample lib/a.so named run src/moved src/vendored"
    )


async def test_compiled_files_are_older_than_sources_after_every_reset_and_commit(project):
    project.run_shell(BUILD_FUNCTION + "build unit old; echo '!<arch>' > z.a")
    base = await project.take_snapshot({"add.c": "a+b"})
    staleness_check = "test add.c -nt unit; test add.c -nt z.a; git diff --quiet -- z.a"
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell(staleness_check, checkout.path)
        project.run_shell(
            BUILD_FUNCTION + "echo a-b > add.c; touch -d @0 add.c; build unit new; touch z.a", checkout.path
        )
        result = await checkout.commit_changes(base, project.create_write_policy(expected_artifacts=["unit"]), "work")
        project.run_shell(staleness_check, checkout.path)
    for commit in (base, result.commit, result.commit):
        async with project.pool.acquire_checkout(commit) as checkout:
            project.run_shell(staleness_check + "; touch unit z.a", checkout.path)
    project.pool.close()
    async with project.create_pool().acquire_checkout(result.commit) as checkout:
        project.run_shell(staleness_check, checkout.path)
        unchanged_result = await checkout.commit_changes(result.commit, project.create_write_policy(), "idle")
    assert result.changed_paths == ("add.c", "unit")
    assert unchanged_result.changed_paths == ()
    assert unchanged_result.excluded_paths == ()


async def test_compiled_file_change_is_detected_with_same_size_and_mtime(project):
    project.run_shell(BUILD_FUNCTION + "build one 1; build two 2")
    await project.take_snapshot()
    assert (await project.run_attempt("cp -p one two", also_writable=["two"])).changed_paths == ("two",)
    assert (await project.run_attempt("rm one; rm two; mkdir two; touch two/a")).changed_paths == (
        "one",
        "two",
        "two/a",
    )
    assert (await project.run_attempt("true")).changed_paths == ()


async def test_out_of_scope_new_files_are_excluded_and_edits_refused(project):
    await project.take_snapshot(INITIAL_FILES)
    result = await project.run_attempt("touch notes pkg/c.py; echo 2 > app.py", writable_files=["pkg/"])
    assert result.excluded_paths == ("notes",)
    assert result.violations == ("app.py is outside this task's writable_files. It may change: pkg/.",)


async def test_second_commit_contains_all_changes_of_attempt(project):
    base = await project.take_snapshot(INITIAL_FILES)
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell("mkdir tests; touch tests/test_a.py; rm app.py", checkout.path)
        first_result = await checkout.commit_changes(base, project.create_write_policy(), "first")
        project.run_shell("touch left_by_a_check", checkout.path)
        await checkout.reset_to_commit(first_result.commit)
        FileOperations(checkout.path, project.directory, project.create_write_policy()).write_file(
            "tests/test_a.py", "its own test"
        )
        project.run_shell("echo 1 > app.py", checkout.path)
        second_result = await checkout.commit_changes(base, project.create_write_policy(), "second")
        assert second_result.changed_paths == ("tests/test_a.py",)
        assert second_result.violations == ()
        assert project.run_shell("git log --format=%s", checkout.path) == "Snapshot\n"


@pytest.mark.parametrize("checkout_mode", ["uncached directories"], indirect=True)
async def test_checkout_of_killed_process_is_reused_even_if_corrupted(project):
    base = await project.take_snapshot(INITIAL_FILES)
    script = (
        "import asyncio, pathlib, sys; from swarm_ray.workspace import *\n"
        "async def main():\n"
        f"    snapshot = Snapshot('{base}', '', '')\n"
        "    pool = CheckoutPool(Repo(pathlib.Path('.swarm/git')), pathlib.Path('.swarm/checkouts'), snapshot)\n"
        f"    async with pool.acquire_checkout('{base}') as checkout:\n"
        "        print(checkout.path, flush=True); sys.stdin.read()\n"
        "asyncio.run(main())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=project.directory, **pipes) as process:
        locked_path = process.stdout.readline().strip()
        async with project.pool.acquire_checkout(base) as checkout:
            assert str(checkout.path) != locked_path
        process.kill()
    for corruption_command in ("echo 2 > app.py; touch junk ../index.lock", "echo torn > ../index; touch junk"):
        project.run_shell(corruption_command, locked_path)
        pool = project.create_pool()
        async with pool.acquire_checkout(base) as checkout:
            assert str(checkout.path) == locked_path
            assert project.read_tree(checkout.path) == project.read_tree()
        checkout.release_lock()


async def test_cancellation_waits_for_running_thread():
    started = threading.Event()
    released = threading.Event()
    finished = threading.Event()

    def block_until_released():
        started.set()
        released.wait()
        finished.set()

    task = asyncio.create_task(wrap_in_thread(block_until_released)())
    await asyncio.to_thread(started.wait)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    assert not task.done()
    released.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert finished.is_set()


async def test_reset_restores_file_that_command_changed_after_commit(project):
    base = await project.take_snapshot({"a.txt": "old"})
    async with project.pool.acquire_checkout(base, allows_commands=False) as checkout:
        (checkout.path / "b.txt").write_text("new")
        result = await checkout.commit_changes(base, project.create_write_policy(), "Add b.txt")
        await checkout.ensure_git_directory()
        project.run_shell("echo changed > a.txt", checkout.path)

    async with project.pool.acquire_checkout(result.commit, allows_commands=False) as checkout:
        assert (checkout.path / "a.txt").read_text() == "old"
