import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import DOUBLING, ROOT, cli, play, start_cli, strict_json, uv, write_module

import envyard as ey

REPORTS_SIX = """
import importlib.util, six

def load_environment():
    has_cli = importlib.util.find_spec("cyclopts") is not None
    grade = lambda: {"score": 1, "six": int(six.__version__.split(".")[1]), "has_cli": has_cli}
    return ey.SingleTurnEnv([{"question": "q", "answer": "a"}], ey.Rubric([grade]))
"""


def package(name, source, *needs, folder="environments"):
    write_module(source, f"{folder}/{name}/{name}")
    project = f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {json.dumps(["envyard", *needs])}\n'
    Path(folder, name, "pyproject.toml").write_text(project)


def test_a_module_is_found_by_either_spelling_its_folder_or_its_file():
    package("my_sums", DOUBLING)
    for name in ("my-sums", "my_sums", "environments/my_sums/", Path("environments/my_sums/my_sums.py")):
        assert ey.load(name, n=7).size("eval") == 7


def test_a_local_module_hides_a_bundled_one_and_none_hides_the_standard_library():
    package("wordle", DOUBLING)
    assert ey.load("wordle").size("eval") == 4
    Path("environments").rename("elsewhere")
    assert ey.load("elsewhere/wordle").size("eval") == 4
    assert ey.load("wordle").size("eval") == 100  # having been loaded does not make the other one installed
    assert play(write_module(DOUBLING, "random"), "oracle").summary.avg_reward == 1


def test_loading_a_module_without_its_requirements_says_what_to_install():
    package("needy", "import not_here" + DOUBLING, "not-here>=2")
    with pytest.raises(ModuleNotFoundError, match="install not-here>=2"):
        ey.load("needy")


def test_a_warning_while_loading_reaches_the_user(caplog):
    play(write_module("import warnings; warnings.warn('3 rows dropped')" + DOUBLING), "oracle")
    assert "3 rows dropped" in caplog.text


@pytest.mark.slow
def test_two_pins_of_one_library_both_run_and_runs_that_start_at_once_share_a_build(monkeypatch):
    monkeypatch.setenv("ENVYARD_CACHE", "cache")
    package("old", REPORTS_SIX, "six==1.14.0")
    package("new", REPORTS_SIX, "six==1.15.0")
    runs = [start_cli("eval", name, "-m", "oracle", "--json") for name in ("old", "old", "new")]
    said = [run.communicate() for run in runs]
    metrics = [strict_json(out)["avg_metrics"] for out, _ in said]
    assert [(m["six"], m["has_cli"]) for m in metrics] == [(14, 0), (14, 0), (15, 0)]
    assert sum(errors.count("Installed 2 packages") for _, errors in said) == 2
    again = cli("eval", "old", "-m", "oracle", "--json", "--workers", 0)
    assert (strict_json(again.stdout)["avg_metrics"]["six"], "venv" in again.stderr) == (14, False)


@pytest.mark.slow
def test_a_sibling_module_is_resolved_locally_with_its_requirements():
    package("base_of_ours", REPORTS_SIX, "six==1.14.0", folder="elsewhere")
    package(
        "top", "load_environment = lambda: ey.load('base-of-ours')", "base-of-ours>=1", folder="elsewhere"
    )
    assert play("elsewhere/top", "oracle").summary.avg_metrics["six"] == 14


@pytest.mark.slow
def test_a_single_file_declares_its_requirements_inline():
    module = write_module('# /// script\n# dependencies = ["six==1.14.0"]\n# ///' + REPORTS_SIX)
    assert play(module, "oracle").summary.avg_metrics["six"] == 14


@pytest.mark.slow
def test_requirements_that_cannot_be_met_are_bad_input():
    package("torn", DOUBLING, "six==1.14.0", "six==1.15.0")
    with pytest.raises(ey.UsageError, match=r"requirements of torn could not be installed.*six"):
        play("torn", "oracle")


@pytest.mark.slow
def test_the_wheel_carries_the_modules_and_an_installed_module_is_found():
    uv("build", str(ROOT), "--out-dir", "dist")
    uv("venv", "--python", sys.executable, "venv")
    uv("pip", "install", "--python", "venv", *map(str, Path("dist").glob("*.whl")))
    package("shipped", DOUBLING, folder="source")
    uv("pip", "install", "--python", "venv", "--no-deps", "source/shipped")

    def envyard(*arguments):
        return subprocess.run(["venv/bin/envyard", *arguments], capture_output=True, text=True)

    listed = {m["name"]: m for m in strict_json(envyard("list", "--json").stdout)["modules"]}
    assert listed.pop("shipped")["source"] == "installed"
    assert len(listed) == len(os.listdir(ROOT / "environments"))
    assert all("site-packages" in module["path"] for module in listed.values())
    for name in ("wordle", "vb-wordle-proxy", "shipped"):
        assert (
            strict_json(envyard("eval", name, "-m", "oracle", "-n", "2", "--json").stdout)["avg_reward"] == 1
        )
    without_torch = envyard("eval", "wordle")
    assert (without_torch.returncode, '"local" extra' in without_torch.stderr) == (2, True)
