"""Whatever stops a sync, and wherever, the next one ends as a clean one would."""

import random
import shutil
import signal
from collections import Counter

import pytest

from tests.support.packages import Release
from tests.sync.locked import binary, contents, faults


def release(name, version, **more):
    files = {f"{name}/__init__.py": f"v = {version}", f"{name}/v{version}/core.so": binary(name + version)}
    return Release(name, version, files=files | {"space/__init__.py": ""}, scripts={name: f"{name}:main"}, **more)


class Scenario:
    """A sync that can be repeated from the same start: with an empty cache, and an old environment or none."""

    def __init__(self, project, tmp_path, upgrade, build):
        self.project, self.gpulock, self.saved = project, project.gpulock, tmp_path / "saved"
        if upgrade:
            project.lock(release("alpha", "1"), release("gone", "1"), release("stays", "1"))
            self.gpulock("sync")
            shutil.copytree(project.venv, self.saved, symlinks=True)
            self.before = contents(project.venv)
        new = release("new", "1", tags=()) if build else release("new", "1")
        project.lock(release("alpha", "2"), new, release("stays", "1"))
        self.reset()
        self.gpulock("sync", env=faults(log=tmp_path / "log"))
        self.steps = (tmp_path / "log").read_text().splitlines()
        self.clean = contents(project.venv)

    def reset(self):
        for folder in (self.project.venv, self.gpulock.cache):
            shutil.rmtree(folder, ignore_errors=True)
        if self.saved.exists():
            shutil.copytree(self.saved, self.project.venv, symlinks=True)

    def renames(self):
        """The steps of the change itself."""
        journal = [number for number, step in enumerate(self.steps, 1) if "/journal.json" in step]
        return list(range(journal[0] + 1, journal[-1] + 1))

    def stop_at(self, step, fault):
        self.reset()
        return self.gpulock("sync", env=faults(at=f"{step}:{fault}"), code=None)

    def check_next_sync(self, step):
        self.gpulock("sync")
        assert contents(self.project.venv) == self.clean, f"after step {step}: {self.steps[step - 1]}"


def test_a_kill_or_a_full_disk_in_the_middle_of_the_change(project, tmp_path):
    scenario = Scenario(project, tmp_path, upgrade=True, build=False)
    step = scenario.renames()[-4]
    assert "No space left" in scenario.stop_at(step, "ENOSPC").stderr
    assert contents(project.venv) == scenario.before
    assert scenario.stop_at(step, "SIGKILL").code == -signal.SIGKILL
    assert contents(project.venv) != scenario.before
    scenario.check_next_sync(step)


@pytest.mark.system
@pytest.mark.parametrize("upgrade", [False, True])
def test_sixty_kill_points(project, tmp_path, upgrade):
    scenario = Scenario(project, tmp_path, upgrade, build=upgrade)
    others = sorted({*range(1, len(scenario.steps) + 1)} - {*scenario.renames()})
    steps = [*scenario.renames(), *random.Random(9).sample(others, 60 - len(scenario.renames()))]
    codes = Counter()
    for step in steps:
        codes[scenario.stop_at(step, "SIGKILL").code] += 1
        scenario.check_next_sync(step)
    assert codes[-signal.SIGKILL] >= 55  # threads vary the number of steps a little, so the last ones may not come


@pytest.mark.system
def test_a_kill_while_undoing_a_killed_sync(project, tmp_path):
    scenario = Scenario(project, tmp_path, upgrade=True, build=False)
    killed = scenario.renames()[-1]
    scenario.stop_at(killed, "SIGKILL")
    scenario.gpulock("sync", env=faults(log=tmp_path / "log"))
    steps = enumerate((tmp_path / "log").read_text().splitlines(), 1)
    undoing = [number for number, step in steps if step.startswith("os.rename") and "/work/" in step]
    for step in undoing[: len(scenario.renames()) : 2]:
        scenario.stop_at(killed, "SIGKILL")
        scenario.gpulock("sync", env=faults(at=f"{step}:SIGKILL"), code=-signal.SIGKILL)
        scenario.check_next_sync(killed)


@pytest.mark.system
@pytest.mark.parametrize("fault", ["ENOSPC", "SIGINT"])
def test_a_failed_sync_leaves_the_old_environment(project, tmp_path, fault):
    scenario = Scenario(project, tmp_path, upgrade=True, build=False)
    failures = 0
    for step in random.Random(9).sample(range(1, scenario.renames()[-1]), 25):
        result = scenario.stop_at(step, fault)
        assert "unexpected" not in result.stderr
        if result.code:  # some steps are optional
            failures += 1
            assert contents(project.venv) == scenario.before, scenario.steps[step - 1]
    assert failures > 10
