import pytest

from swarm_ray.policy.secret_masking import Secret, SecretMasker
from swarm_ray.workspace import FileOperations, tree_cleanup

INITIAL_FILES = {"app.py": "1\n", "pkg/a.py": "a\n", "pkg/b.py": "b\n", ".gitignore": "*.local\ndist/\n"}
SECRET_VALUE = "k3Jd92mXq8Lp04Zr7Tb1"


async def list_changed_paths(project, base, commit):
    return [change.path for change in await project.repo.list_changes(base, commit)]


async def test_checkpoint_is_created_only_after_a_change(project):
    base = await project.take_snapshot(INITIAL_FILES)
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell("touch app.py x.local; mkdir __pycache__; touch __pycache__/a.pyc", checkout.path)
        assert await checkout.create_checkpoint(base) is None
        project.run_shell("mkdir generated; touch generated/a.py", checkout.path)
        assert await checkout.create_checkpoint(base, excluded_paths=["generated"]) is None
        project.run_shell("rm -r generated", checkout.path)
        for content in ("2", "3"):
            project.run_shell(f"echo {content} > app.py", checkout.path)
            checkpoint = await checkout.create_checkpoint(base)
            assert await project.repo.read_file(checkpoint, "app.py") == f"{content}\n".encode()
            assert await checkout.create_checkpoint(base) is None
        project.run_shell("git restore app.py", checkout.path)
        assert await checkout.create_checkpoint(base) == base


async def test_checkpoint_and_violations_leave_tree_and_index_unchanged(project):
    base = await project.take_snapshot(INITIAL_FILES)
    write_policy = project.create_write_policy(writable_files=["pkg/"])
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell(
            "echo 2 > app.py; git add app.py; touch notes x.local pkg/c.py; mkdir empty; mkfifo pipe", checkout.path
        )
        inspect_command = "ls -R; git status --short --ignored"
        expected_state = project.run_shell(inspect_command, checkout.path)

        checkpoint = await checkout.create_checkpoint(base, write_policy=write_policy)
        violations = await checkout.find_violations(base, write_policy)

        assert project.run_shell(inspect_command, checkout.path) == expected_state
        assert await list_changed_paths(project, base, checkpoint) == ["app.py", "notes", "pkg/c.py"]
        assert [violation.split()[0] for violation in violations] == ["app.py", "notes"]
        project.run_shell("echo 1 > app.py; rm notes", checkout.path)
        assert await checkout.find_violations(base, write_policy) == ()


@pytest.mark.parametrize(
    "command",
    [
        "rm -r pkg; echo file > pkg; rm app.py; mkdir app.py; echo x > app.py/x",
        "mv pkg moved; ln -s moved pkg; chmod +x app.py",
        "printf '\\0\\377' > 'a \"b\"\nc'; : > pkg/a.py",
    ],
)
async def test_restored_checkpoint_has_same_files(project, monkeypatch, command):
    monkeypatch.setattr(tree_cleanup, "TIMESTAMP_RESOLUTION_NS", 12_000_000)
    base = await project.take_snapshot(INITIAL_FILES)
    async with project.pool.acquire_checkout(base) as checkout:
        await checkout.create_checkpoint(base)
        project.run_shell(command, checkout.path)
        checkpoint = await checkout.create_checkpoint(base)
        async with project.pool.acquire_checkout(checkpoint, base) as restored:
            assert project.read_tree(restored.path) == project.read_tree(checkout.path)
            assert await restored.create_checkpoint(base) is None
            result = await restored.commit_changes(base, project.create_write_policy(), "work")
    assert await list_changed_paths(project, checkpoint, result.commit) == []


async def test_restored_checkpoint_is_validated_as_uncommitted_changes(project):
    base = await project.take_snapshot(INITIAL_FILES)
    task_fields = {"writable_files": ["*.py", "*.log"], "expected_artifacts": ["dist/a.js"]}
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell("echo 2 > app.py; mkdir dist; touch notes dist/a.js dist/b.js data.db", checkout.path)
        checkpoint = await checkout.create_checkpoint(base, write_policy=project.create_write_policy(**task_fields))

    async with project.pool.acquire_checkout(checkpoint, base) as checkout:
        assert project.run_shell("git diff --name-only", checkout.path) == "app.py\n"
        result = await checkout.commit_changes(base, project.create_write_policy(**task_fields), "work")

    assert result.changed_paths == ("app.py", "dist/a.js")
    assert result.excluded_paths == ("notes",)
    assert result.violations == ()


async def test_explicitly_written_log_file_is_preserved_on_restore(project):
    base = await project.take_snapshot(INITIAL_FILES)
    write_policy = project.create_write_policy()
    async with project.pool.acquire_checkout(base) as checkout:
        FileOperations(checkout.path, project.directory, write_policy).write_file("sample.log", "line")
        checkpoint = await checkout.create_checkpoint(base, write_policy=write_policy)
    async with project.pool.acquire_checkout(checkpoint, base) as checkout:
        result = await checkout.commit_changes(base, project.create_write_policy(), "work")
    assert result.changed_paths == ("sample.log",)


async def test_file_that_adds_a_secret_keeps_its_last_checkpointed_version(project):
    base = await project.take_snapshot(INITIAL_FILES)
    masker = SecretMasker((Secret("API_KEY", SECRET_VALUE),), has_grants=True)
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell("echo 2 > app.py", checkout.path)
        await checkout.create_checkpoint(base, masker)
        project.run_shell(f"echo {SECRET_VALUE} | tee app.py new.py; touch {SECRET_VALUE} safe.py", checkout.path)

        checkpoint = await checkout.create_checkpoint(base, masker)

        assert SECRET_VALUE in (checkout.path / "app.py").read_text()
    assert await list_changed_paths(project, base, checkpoint) == ["app.py", "safe.py"]
    assert await project.repo.read_file(checkpoint, "app.py") == b"2\n"
    assert SECRET_VALUE.encode() not in project.repo.git.run("cat-file", "--batch-all-objects", "--batch")


async def test_merge_with_markers_rebases_changes_onto_new_head(project):
    base = await project.take_snapshot(INITIAL_FILES | {"image": b"\0base"})
    head = await project.run_attempt("echo ours | tee app.py new.py other.py; rm pkg/a.py; printf '\\0a' > image")
    work = await project.run_attempt("echo theirs | tee app.py new.py pkg/a.py pkg/b.py; printf '\\0b' > image")

    commit, conflicts = await project.repo.merge_with_markers(head.commit, base, work.commit)

    assert conflicts == ("app.py", "image", "new.py", "pkg/a.py")
    assert await list_changed_paths(project, head.commit, commit) == ["app.py", "new.py", "pkg/a.py", "pkg/b.py"]
    for path in ("app.py", "new.py"):
        content = await project.repo.read_file(commit, path)
        assert content == b"<<<<<<< already merged\nours\n=======\ntheirs\n>>>>>>> this task\n"


@pytest.mark.parametrize("later_files", [{}, {"app.py": "3\n"}, {"pkg/b.py": "4\n"}])
async def test_file_tools_need_no_private_repository(project, later_files):
    base = await project.take_snapshot(INITIAL_FILES)
    write_policy = project.create_write_policy()
    checkpoint_files = {"app.py": "2\n", "pkg/[c].py": "c\n"}
    async with project.pool.acquire_checkout(base, allows_commands=False) as checkout:
        files = FileOperations(checkout.path, project.directory, write_policy)
        for path, content in checkpoint_files.items():
            files.write_file(path, content)
        checkpoint = await checkout.create_checkpoint(base, write_policy=write_policy)
        assert await list_changed_paths(project, base, checkpoint) == list(checkpoint_files)
        for path, content in later_files.items():
            files.write_file(path, content)

        result = await checkout.commit_changes(base, write_policy, "task")

        expected_files = checkpoint_files | later_files
        assert list(result.changed_paths) == await list_changed_paths(project, base, result.commit)
        assert list(result.changed_paths) == sorted(expected_files)
        for path, content in expected_files.items():
            assert await project.repo.read_file(result.commit, path) == content.encode()
        assert not checkout.git_directory.exists()
        await checkout.ensure_git_directory()
        assert project.run_shell("git diff --name-only", checkout.path).splitlines() == sorted(expected_files)


async def test_checkpoint_includes_changes_of_first_command(project):
    base = await project.take_snapshot(INITIAL_FILES)
    async with project.pool.acquire_checkout(base, allows_commands=False) as checkout:
        assert await checkout.create_checkpoint(base) is None
        await checkout.ensure_git_directory()
        project.run_shell("echo 2 > app.py; git rm -q pkg/a.py", checkout.path)
        checkpoint = await checkout.create_checkpoint(base)
        assert await list_changed_paths(project, base, checkpoint) == ["app.py", "pkg/a.py"]


@pytest.mark.parametrize("commands", [["git stash", "sed -i s/e/E/ app.py"], ["git stash; sed -i s/e/E/ app.py"]])
async def test_checkpoint_keeps_stashed_and_later_changes_of_one_file(project, commands):
    base = await project.take_snapshot({"app.py": "a\nb\nc\nd\ne\n"})
    async with project.pool.acquire_checkout(base) as checkout:
        for command in ["sed -i s/a/A/ app.py", *commands]:
            project.run_shell(command, checkout.path)
            checkpoint = await checkout.create_checkpoint(base)

        assert await project.repo.read_file(checkpoint, "app.py") == b"A\nb\nc\nd\nE\n"
        assert await checkout.create_checkpoint(base) is None


async def test_credential_file_is_stored_only_if_requested(project):
    content = f"API_TOKEN={SECRET_VALUE}"
    base = await project.take_snapshot({".gitignore": "prod.env\n"})
    write_policy = project.create_write_policy(also_writable=["named.env"])
    async with project.pool.acquire_checkout(base) as checkout:
        FileOperations(checkout.path, project.directory, write_policy).write_file("prod.env", content)
        project.run_shell("cp prod.env copy.env; cp prod.env named.env", checkout.path)
        checkpoint = await checkout.create_checkpoint(base, write_policy=write_policy)
        result = await checkout.commit_changes(base, write_policy, "work")

    assert await list_changed_paths(project, base, checkpoint) == ["named.env"]
    assert result.excluded_paths == ("copy.env", "prod.env")
