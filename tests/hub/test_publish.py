"""Push and pull, through the real `prime` command and a stand-in for the hub."""

import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from bridges.vf_tools import in_full, vf_eval
from hub.stand_in import StandIn
from support import ROOT, cli, play, saved, strict_json, uv, write_module
from uv import find_uv_bin

from envyard.hub.scaffold import scaffold


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    cache = subprocess.run([find_uv_bin(), "cache", "dir"], capture_output=True, text=True).stdout.strip()
    with StandIn() as server:
        for name in [name for name in os.environ if name.startswith("PRIME_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PRIME_API_BASE_URL", server.url)
        monkeypatch.setenv("PRIME_API_KEY", "any")
        monkeypatch.setenv("UV_CACHE_DIR", cache)
        monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield server
        server.shutdown()


def ok(*arguments):
    done = cli(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def refused(*arguments):
    done = cli(*arguments)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stdout + done.stderr
    return done.stderr


def right_when_even(body):
    total = sum(int(word.strip("?")) for word in body["messages"][-1]["content"].split()[2::2])
    return f"<answer>{total - total % 2}</answer>"


@pytest.mark.slow
def test_the_round_trip_gives_equal_rewards_and_pull_keeps_local_changes(hub, endpoint):
    def evaluate():
        run = strict_json(ok("eval", "sums", *endpoint.flags, "-n", 8, "--json"))["run"]
        metadata = json.loads(Path(run, "metadata.json").read_text())
        return [row["reward"] for row in saved(run)], metadata["version_info"]["env_origin"]

    endpoint.script = right_when_even
    ok("init", "sums")
    rewards, _ = evaluate()
    assert set(rewards) == {0, 1}
    assert "Pushed me/sums@0.1.0 (private)" in ok("push", "sums", "--private")
    assert hub.posted("/resolve")[0]["visibility"] == "PRIVATE"
    [run], [batch] = hub.posted("/evaluations/"), hub.posted("/samples")
    assert not run.get("is_public")
    assert os.getcwd() not in json.dumps(run)
    assert sorted(sample["reward"] for sample in batch["samples"]) == sorted(rewards)
    assert ok("push", "sums", "--private", "--no-check") == "me/sums is up to date.\n"
    assert "was not pulled" in refused("pull", "me/sums")  # into the author's own folder

    for name in ("pulled", "empty"):
        Path(name).mkdir()
    with chdir("pulled"):
        ok("pull", "me/sums")
        assert evaluate() == (rewards, "me/sums@0.1.0")
    with chdir("empty"):
        ok("install", "me/sums")
        assert evaluate() == (rewards, "me/sums@0.1.0")
        assert "not found" in refused("install", "me/nothing")

    project = Path("environments/sums/pyproject.toml")
    project.write_text(project.read_text().replace("0.1.0", "0.2.0"))
    Path("environments/sums/test_sums.py").unlink()
    evaluate()
    ok("push", "sums", "--public", "--no-runs", "--no-check")
    assert (hub.posted("/resolve")[-1]["visibility"], len(hub.posted("/evaluations/"))) == ("PUBLIC", 1)
    with chdir("pulled/environments/sums"):
        original = Path("sums.py").read_text()
        Path("sums.py").write_text(original + "# mine\n")
        assert "local changes, in sums.py" in refused("pull", "me/sums", "-o", ".")
        assert Path("sums.py").read_text().endswith("# mine\n")
        assert "0.1.0" in Path("pyproject.toml").read_text()
        Path("sums.py").write_text(original)
        assert "me/sums@0.2.0" in ok("pull", "me/sums", "-o", ".")
        assert (Path("test_sums.py").exists(), Path("outputs").exists()) == (False, True)


PINNED = """
from pathlib import Path

@ey.entry_point
def load_environment():
    import pydantic

    assert pydantic.VERSION.startswith("1.")
    count = int((Path(__file__).parent / "pinned_data" / "count.txt").read_text())
    return ey.load("vb-wordle-proxy", num_eval_examples=count)
"""


@pytest.mark.slow
def test_a_pushed_wheel_runs_with_no_checkout_with_its_data_its_siblings_and_a_conflicting_pin(hub, endpoint):
    folder = scaffold("pinned", "single")
    write_module(PINNED, folder / "pinned")
    (folder / "pinned_data").mkdir()
    (folder / "pinned_data/count.txt").write_text("3")
    project = folder / "pyproject.toml"
    project.write_text(
        project.read_text().replace('"envyard"', '"envyard[judge]", "vb-wordle-proxy", "pydantic<2"')
    )
    ours = endpoint.play("pinned", in_full(lambda _: "<guess>slate</guess>")).rollouts
    ok("push", "pinned", "--private")
    [wheel] = (Path(name) for name in hub.files if name.endswith(".whl"))
    wheel.write_bytes(hub.files[wheel.name])
    Path("environments").rename("gone")

    uv("venv", "--python", sys.executable)
    uv("pip", "install", "--python", ".venv", "verifiers==0.4.0", wheel)
    python = Path(".venv/bin/python").absolute()
    theirs = vf_eval("0.4.0", "pinned", endpoint.url, python=python)
    assert [row["reward"] for row in theirs] == [rollout.reward for rollout in ours]
    assert len({rollout.reward for rollout in ours}) > 1

    ok("install", "qa", "--into", ".venv")  # a second copy of envyard, beside the first
    code = "import envyard as ey, qa; print(ey.__file__); ey.load('vb-wordle-proxy'); ey.Judge, ey.evaluate"
    where = subprocess.run([python, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "site-packages" in where
    ok("install", wheel)
    assert [r.reward for r in endpoint.play("pinned").rollouts] == [rollout.reward for rollout in ours]


@pytest.mark.slow
def test_the_run_of_an_editable_module_goes_without_its_path(hub):
    scaffold("sums", "single").rename("sums")
    ok("install", "./sums")
    ok("eval", "sums", "-m", "oracle", "-n", 1)
    ok("push", "sums", "--private", "--no-check")
    [run] = map(json.dumps, hub.posted("/evaluations/"))
    assert ("(editable)" in run, os.getcwd() in run) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "pushed_before"), [(r"\.whl$", False), (r"\.tar\.gz$", False), ("/versions$", True)]
)
def test_a_push_that_stopped_half_way_is_not_called_up_to_date(hub, broken, pushed_before):
    folder, push = scaffold("sums", "single"), ("push", "sums", "--private", "--no-check")
    if pushed_before:
        ok(*push)
        (folder / "more.py").touch()
    hub.broken = broken
    assert "`prime env push` failed" in refused(*push)
    hub.broken = None
    assert "does not give it back as me/sums@0.1.0" in refused(*push)
    project = folder / "pyproject.toml"
    project.write_text(project.read_text().replace("0.1.0", "0.1.1"))
    assert "Pushed me/sums@0.1.1" in ok(*push)


@pytest.mark.slow
def test_the_samples_that_prime_skips_are_named(hub, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    scaffold("sums", "single")
    with Path(play("sums", "oracle", num_examples=1, save=True).path, "results.jsonl").open("a") as results:
        results.write(json.dumps({"example_id": 1, "completion": "long " * 5_500_000}) + "\n{torn\n")
    done = cli("push", "sums", "--private", "--no-check")
    assert done.returncode == 0, done.stderr
    assert "exceeds maximum payload size" in done.stderr and "Skipped 1 invalid lines" in done.stderr
    assert {sample["example_id"] for batch in hub.posted("/samples") for sample in batch["samples"]} == {0}


def test_a_dry_run_lists_the_files_and_uploads_nothing(hub):
    folder = scaffold("sums", "single")
    for name, text in {
        ".env": "KEY=1",
        ".gitignore": ".env\n*.log",
        "a.log": "",
        "LICENSE": "",
        "data/a.csv": "",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    run = play("sums", "oracle", num_examples=1, save=True).path
    listed = ok("push", "sums", "--public", "--dry-run").splitlines()
    own = ["README.md", "data/a.csv", "pyproject.toml", "sums.py", "test_sums.py"]
    assert [name for name in listed if not name.startswith("_carried/")] == [
        *own,
        f"{run}/metadata.json",
        f"{run}/results.jsonl",
    ]
    assert "_carried/src/envyard/core/types.py" in listed
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        (".env", "A=1", ".env is a file for keys"),
        ("data/prod.env", "A=1", "prod.env is a file for keys"),
        ("config.py", f"\nKEY = 'sk-{'a1' * 15}'", "config.py, line 2, seems to hold a key"),
        ("data/notes.txt", "open-sesame-12345", "notes.txt, line 1, seems to hold a key"),
        ("tasks.jsonl", "{}", "seems to need tasks.jsonl"),
        ("data/build/tasks.jsonl", "{}", "seems to need data/build/tasks.jsonl"),
        ("sums.py", "def load_environment(): open('../../tasks.csv')", "FileNotFoundError"),
        ("sums.py", "def load_environment(): open('tasks.csv')", "FileNotFoundError"),
        ("sums.py", "def load_environment(): ey.load('wordle')", "List that among the dependencies"),
    ],
)
def test_a_key_or_a_file_that_would_stay_behind_stops_a_push(hub, monkeypatch, name, text, why):
    monkeypatch.setenv("MY_API_KEY", "open-sesame-12345")
    Path("tasks.csv").touch()
    file = scaffold("sums", "single") / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    said = refused("push", "sums", "--private")
    assert (why in said, "open-sesame" in said, hub.requests) == (True, False, []), said


def test_a_reward_that_fails_the_check_is_not_pushed(hub):
    file = scaffold("sums", "single") / "sums.py"
    file.write_text(file.read_text().replace("== answer", "is not None"))
    done = cli("push", "sums", "--private")
    assert (done.returncode, "Nothing was uploaded" in done.stderr, hub.requests) == (1, True, [])


def test_visibility_is_never_assumed_and_a_slug_has_an_owner():
    for flags in ([], ["--private", "--public"]):
        assert "either --private or --public" in refused("push", "wordle", *flags)
    for slug in ("wordle", "me/..", "a/b/c"):
        assert "OWNER/NAME" in refused("pull", slug)


@pytest.mark.parametrize(
    ("target", "variable", "command"),
    [
        ("push-private", "ENV_ID", "push my/name --private"),
        ("push-public", "ENV_ID", "push my/name --public"),
        ("pull", "ENV_SLUG", "pull my/name"),
    ],
)
def test_a_make_target_needs_its_variable(target, variable, command):
    Path("envyard").write_text('#!/bin/sh\necho "$@"')
    Path("envyard").chmod(0o755)
    make = ["make", "-s", "-f", ROOT / "Makefile", "-o", "install", "BIN=.", target]
    missing = subprocess.run(make, capture_output=True, text=True)
    assert (missing.returncode, f"{variable} is missing" in missing.stderr) == (2, True)
    assert (
        subprocess.run([*make, f"{variable}=my/name"], capture_output=True, text=True).stdout
        == f"{command}\n"
    )
