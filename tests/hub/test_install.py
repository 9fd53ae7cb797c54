import hashlib
import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest
from hub.stand_in import StandIn
from support import DOUBLING, cli, play, strict_json, write_module

import envyard as ey
from envyard.hub.git import GitSource, parse


def folder(path, source=DOUBLING, needs=()):
    name = Path(path).name
    write_module(source, f"{path}/{name}")
    project = (
        f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = {json.dumps(["envyard", *needs])}\n'
    )
    Path(path, "pyproject.toml").write_text(project)


def wheel(name, version, source, needs=(), package=None):
    path, info = Path(f"{name}-{version}-py3-none-any.whl"), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{package or name}/__init__.py", "import envyard as ey\n" + source)
        requires = "".join(f"Requires-Dist: {line}\n" for line in needs)
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def install(source):
    done = cli("install", source)
    assert done.returncode == 0, done.stderr


def origin_in_a_run(name):
    run = play(name, "oracle", num_examples=1, save=True)
    assert run.summary.avg_reward == 1
    return json.loads((run.path / "metadata.json").read_text())["version_info"]["env_origin"]


def listed():
    return {module["name"]: module for module in strict_json(cli("list", "--json").stdout)["modules"]}


def test_a_folder_stays_editable_is_listed_and_survives_being_uninstalled():
    folder("source/my_sums")
    install("source/my_sums")
    write_module(DOUBLING.replace("n: int = 4", "n: int = 9"), "source/my_sums/my_sums")
    assert ey.load("my-sums").size("eval") == 9
    about = listed()["my-sums"]
    assert (about["source"], about["version"], about["arguments"]) == ("installed", "1.0", ["n=9"])
    assert about["origin"] == origin_in_a_run("my-sums") == f"{Path('source/my_sums').resolve()} (editable)"
    assert cli("uninstall", "my_sums").returncode == 0
    assert "my-sums" not in listed()
    assert Path("source/my_sums/my_sums.py").exists()


def test_a_folder_that_has_gone_is_named_and_can_still_be_uninstalled():
    folder("source/fleeting")
    install("source/fleeting")
    Path("source").rename("moved")
    with pytest.raises(ey.UsageError, match=r"source/fleeting \(editable\), which is gone"):
        ey.load("fleeting")
    assert (cli("list").returncode, cli("uninstall", "fleeting").returncode) == (0, 0)


def test_a_wheel_is_recorded_by_its_hash_and_a_bad_one_does_not_replace_it():
    good = wheel("some_sums", "2.0", DOUBLING, ["envyard"], package="adding")
    install(good)
    assert cli("install", wheel("some_sums", "3.0", "nothing = 0")).returncode == 2
    assert origin_in_a_run("some-sums") == f"{good}#sha256={hashlib.sha256(good.read_bytes()).hexdigest()}"
    assert listed()["some-sums"]["version"] == "2.0"


def test_a_git_url_is_recorded_by_its_commit_and_keeps_its_siblings():
    def git(*arguments):
        command = [
            "git",
            "-C",
            "repo",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            *arguments,
        ]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    folder("repo/envs/lower")
    folder("repo/envs/upper", "def load_environment(): return ey.load('lower', n=6)", ["lower"])
    git("init"), git("add", "."), git("commit", "-m", "First"), git("branch", "old/stable")
    commit, url = git("rev-parse", "HEAD"), f"git+{Path('repo').resolve().as_uri()}"
    git("rm", "-r", "envs"), git("commit", "-m", "Second")
    install(f"{url}@old/stable#subdirectory=envs/upper")
    assert origin_in_a_run("upper") == f"{url}@{commit}#subdirectory=envs/upper"
    assert ey.load("upper").size("eval") == 6
    for bad, why in [
        ("#subdirectory=envs/upper", "has no folder"),
        ("@nope", "nope"),
        ("#subdirectory=..", "no folder"),
    ]:
        done = cli("install", url + bad)
        assert (done.returncode, why in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (
            "git+ssh://git@example.invalid/a/b.git@v1#subdirectory=c",
            ("ssh://git@example.invalid/a/b.git", "v1", "c"),
        ),
        ("git@example.invalid:a/b.git", ("git@example.invalid:a/b.git", "", "")),
        ("https://example.invalid/a/b.git@main", ("https://example.invalid/a/b.git", "main", "")),
        ("https://github.com/a/b/tree/main/envs/c", ("https://github.com/a/b", "main", "envs/c")),
        ("https://example.invalid/a-1-py3-none-any.whl", None),
        ("will/wordle", None),
    ],
)
def test_git_addresses_are_read(text, parts):
    assert parse(text) == (parts and GitSource(*parts))


def test_a_password_in_a_git_url_is_not_recorded():
    assert (
        parse("git+https://me:secret@example.invalid/b.git").at("abc")
        == "git+https://example.invalid/b.git@abc"
    )


def test_a_name_on_an_index_is_pinned_and_our_own_names_are_never_asked_for(monkeypatch):
    with StandIn() as index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{index.url}/simple")
        for version in ("1.0", "1.1"):
            file = wheel(
                "puzzles", version, "load_environment = lambda: ey.load('wordle')", ["envyard", "wordle"]
            )
            index.files[file.name] = file.read_bytes()
        install("puzzles")
        assert origin_in_a_run("puzzles") == "puzzles==1.1"
        install("puzzles<1.1")
        assert origin_in_a_run("puzzles") == "puzzles==1.0"
        install("puzzles")
        install("vb-wordle-proxy")
        install("vb-wordle-proxy")
        install(wheel("mine", "1.0", DOUBLING))
        for source in (
            "envyard",
            "mine",
            "./missing",
            "missing.whl",
            "environments/missing",
            "not a name",
            "",
        ):
            done = cli("install", source)
            assert (done.returncode, "Traceback" in done.stderr) == (2, False), source
        assert {path for _, path, _ in index.requests if "simple" in path} == {"/simple/puzzles/"}
        index.shutdown()


@pytest.mark.slow
def test_a_library_that_depends_on_envyard_does_not_bring_one_from_a_registry():
    library = wheel("toolbox", "1.0", "", ["envyard>=99"]).resolve().as_uri()
    folder("source/handy", "import toolbox" + DOUBLING, [f"toolbox @ {library}"])
    install("source/handy")
    assert play("handy", "oracle").summary.avg_reward == 1


@pytest.mark.parametrize(("name", "why"), [("wordle", "did not put it there"), ("..", "no installed module")])
def test_uninstall_removes_only_what_was_installed(name, why):
    folder("source/kept")
    install("source/kept")
    done = cli("uninstall", name)
    assert (done.returncode, why in done.stderr) == (2, True)
    assert os.listdir(Path(os.environ["ENVYARD_HOME"], "modules")) == ["kept"]
