"""Images share their files, and the cache keeps to its cap without taking what is in use."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, needs_sandbox

import envyard as ey
from envyard.sandbox import cache

pytestmark = needs_sandbox

LISTING = "shopt -s globstar; cd /srv; stat -c '%N %F %a %u %Y' **; cat **/*.txt; stat -c %h **/*.txt"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setenv("ENVYARD_CACHE", str(Path("cache").absolute()))


def dockerfile(name, base, *steps):
    Path(name).mkdir()
    Path(name, "Dockerfile").write_text("\n".join([f"FROM {base}", *(f"RUN {step}" for step in steps)]))
    return name


async def output(image, command):
    async with ey.Workspace(image=image) as box:
        return (await box.run(command)).stdout


@pytest.mark.slow
def test_ten_images_of_one_repository_take_little_more_than_one(base_image):
    images = [dockerfile(f"i{n}", base_image, f"echo {n} > /version") for n in range(10)]

    async def together():
        return await asyncio.gather(*(output(image, "cat /version") for image in images))

    assert asyncio.run(together()) == [f"{n}\n" for n in range(10)]
    sizes = [entry.size for entry in cache.entries()]
    assert len(sizes) == 10 and sum(sizes) < 1.3 * max(sizes)


@pytest.mark.slow
def test_an_image_looks_the_same_over_others_as_alone(base_image):
    first = (
        "mkdir -p /srv; cd /srv; mkdir -p d/e f gone; "
        " for n in a b c d/e/x f/y gone/z; do echo 1 > $n.txt; done; "
        "ln -s a.txt link; ln c.txt hard; echo 1 > file; touch -d @5 b.txt"
    )
    second = (
        "cd /srv; rm -r gone f file link; echo 2 > f; mkdir file; echo 2 > b.txt; touch -d @5 b.txt; "
        "chmod 600 a.txt; ln -s d link; rm d/e/x.txt"
    )
    third = "cd /srv; rm f; mkdir f gone; echo 3 > gone/new.txt; chown 7 d"
    steps = [first, second, third]
    images = [dockerfile(f"i{n}", base_image, *steps[:n]) for n in (1, 2, 3)]
    stacked = [asyncio.run(output(image, LISTING)) for image in images]
    assert sorted(entry.size for entry in cache.entries())[1] < 2**20  # so two of them do lie over the first
    for image, seen in zip(images, stacked, strict=True):
        cache.prune(-1)
        assert asyncio.run(output(image, LISTING)) == seen
    assert "gone/new.txt" in stacked[2] and "gone/z.txt" not in stacked[2]


@pytest.mark.slow
def test_what_a_workspace_lies_on_is_not_pruned_and_a_lost_base_is_done_without(base_image):
    lower, upper = (dockerfile(name, base_image, f"echo {name} > /name") for name in ("lower", "upper"))
    asyncio.run(output(lower, "true"))
    [base] = cache.entries()

    async def prune_under_it():
        async with ey.Workspace(image=upper) as box:
            assert "Removed 0 entries" in cli("cache", "--prune").stdout
            return (await box.run("cat /name")).stdout

    assert asyncio.run(prune_under_it()) == "upper\n"
    cache.remove(base.folder)
    assert asyncio.run(output(upper, "cat /name")) == "upper\n"
    assert "Removed 1 entries" in cli("cache", "--prune").stdout


def test_the_oldest_entry_that_no_process_holds_makes_room(monkeypatch):
    folders = [Path("cache/venvs", name).absolute() for name in ("held", "old", "recent", "new")]
    Path("cache/appworld").mkdir(parents=True)
    for age, folder in enumerate(folders):
        folder.mkdir(parents=True)
        (folder / "file").write_bytes(os.urandom(2**20))
        os.utime(folder, (age, age))
    code = "import sys; from envyard.sandbox.cache import Path, hold_for_good as h; h(Path(sys.argv[1]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", f"{code}; input(' ')", folders[0]], **pipes) as holder:
        holder.stdout.read(1)
        os.utime(f"{folders[0]}.use", (0, 0))
        monkeypatch.setenv("ENVYARD_CACHE_GB", str(3.5 / 1024))
        with cache.hold(folders[-1]):
            cache.admit(folders[-1])
        holder.communicate(b"\n")
    assert [folder.exists() for folder in folders] == [True, False, True, True]
    assert "Removed 3 entries" in (shown := cli("cache", "--prune").stdout) and "appworld" in shown
    assert "ENVYARD_CACHE_GB" in cli("cache", env={"ENVYARD_CACHE_GB": "lots"}).stderr


@pytest.mark.slow
def test_setup_checks_a_suites_solutions_ahead_of_a_run():
    for name, solution in {"good": "touch /app/done", "bad": "true"}.items():
        files = {
            "instruction.md": "Make the file done.",
            "task.toml": "",
            "solution/solve.sh": solution,
            "tests/test.sh": "[ -e /app/done ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt",
        }
        for path, text in files.items():
            Path("suite", name, path).parent.mkdir(parents=True, exist_ok=True)
            Path("suite", name, path).write_text(text)
    done = cli("setup", "terminal-tasks", "-a", '{"path": "suite", "jobs": 2}')
    assert "good: ready" in done.stdout and "its own solution earns 0" in done.stdout, done
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 of 2 tasks are ready.")
    assert len(list(Path("cache").glob("terminal-tasks-*/verdicts/*.json"))) == 2
