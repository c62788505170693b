import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.packages import Release

FIXTURES = Path(__file__).parents[2] / "fixtures" / "import"


def git(folder, *arguments, date="2019-10-31T23:30:00-02:00"):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    environment = os.environ | {"GIT_COMMITTER_DATE": date}
    subprocess.run(
        ["git", *identity, *map(str, arguments)], cwd=folder, env=environment, check=True, capture_output=True
    )


def test_a_manifest_is_replaced_only_on_request(gpulock):
    gpulock.write("requirements.txt", "cupy-cuda90\n")
    result = gpulock("import", "requirements.txt", "--dry-run")
    assert result.stdout == 'dependencies = ["cupy"]\n'
    assert "requirements.txt:1  cupy-cuda90  ->  cupy" in result.stderr
    assert not (gpulock.root / "gpulock.toml").exists()
    gpulock.manifest("# mine\n")
    assert "--force" in gpulock("import", "requirements.txt", code=2).stderr
    assert gpulock.read("gpulock.toml") == "# mine\n"
    gpulock("import", "requirements.txt", "--force")
    assert gpulock.read("gpulock.toml") == result.stdout


def test_a_pyproject_gains_a_table_and_keeps_its_bytes(gpulock):
    before = b'[project]\r\nname = "app"  # ours\r\ndependencies = ["six"]\r\n'
    (gpulock.root / "pyproject.toml").write_bytes(before)
    gpulock("import", "pyproject.toml", "--as-of", "2026-12-01")
    after = (gpulock.root / "pyproject.toml").read_bytes()
    assert after == before + b'\r\n[tool.gpulock]\r\nexclude-newer = "2026-12-01"\r\n'
    gpulock("import", "pyproject.toml", code=2)


def test_as_of_git_is_the_files_last_commit_in_utc(gpulock, tmp_path):
    gpulock.write("requirements.txt", "six\n")
    git(gpulock.root, "init")
    assert "knows no commit" in gpulock("import", "requirements.txt", "--as-of", "git", code=2).stderr
    git(gpulock.root, "add", ".")
    git(gpulock.root, "commit", "-m", "First")
    git(gpulock.root, "commit", "--allow-empty", "-m", "Later", date="2024-01-01T00:00:00Z")
    assert 'exclude-newer = "2019-11-01"' in gpulock("import", "requirements.txt", "--as-of", "git", "--dry-run").stdout
    git(tmp_path, "clone", "--depth=1", gpulock.root.as_uri(), "shallow")
    assert "shallow" in gpulock("import", "requirements.txt", "--as-of", "git", cwd=tmp_path / "shallow", code=2).stderr
    assert "neither a date" in gpulock("import", "requirements.txt", "--as-of", "01/02/2020", code=2).stderr


def test_unpinned_requirements_resolve_as_they_did_for_the_authors(gpulock, index):
    index.add(Release("alpha", "1.0", uploaded="2024-05-01"), Release("alpha", "2.0", uploaded="2024-05-02"))
    gpulock.write("environment.yml", "dependencies:\n  - conda-forge::alpha\n  - zlib\n")
    gpulock("import", "environment.yml", "--as-of", "2024-05-01")
    gpulock("lock")
    assert gpulock.versions() == {"alpha": "1.0"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "as_of", "module", "version"),
    [
        ("chainer-2019/requirements.txt", "2019-10-31", "chainer", "6.4.0"),
        ("torch-2022/environment.yml", "2022-08-31", "torch", "1.11.0"),
    ],
)
def test_an_old_repo_comes_to_life(live_gpulock, file, as_of, module, version):
    shutil.copy(FIXTURES / file, live_gpulock.root)
    live_gpulock("import", Path(file).name, "--as-of", as_of)
    live_gpulock.manifest("vendor-indexes = false\n" + live_gpulock.read("gpulock.toml"))
    live_gpulock("sync", timeout=1800)
    assert live_gpulock.python(f"import {module}; print({module}.__version__)").startswith(version)
