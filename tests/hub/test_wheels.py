"""The wheel that `push` and `install --into` build, for each way in which a module may be laid out."""

from pathlib import Path
from zipfile import ZipFile

import pytest
from support import MODULE_FOLDERS, uv

from envyard.hub.staging import carry_envyard, copy_module
from envyard.modules.find import at

pytestmark = pytest.mark.slow


def packed(folder):
    """The wheel's own files, and those that it carries."""
    Path(".gitignore").write_text("*.txt\n")  # of a repository around the copy, which must have no say
    copy = copy_module(at(Path(folder), "path"), Path("staged").absolute())
    carry_envyard(copy, resolve=False)
    uv("build", "--wheel", "-o", "dist", copy.root)
    [wheel] = Path("dist").glob("*.whl")
    with ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        [link] = (name for name in names if name.endswith(".pth"))
        assert f"{archive.read(link).decode().strip()}/envyard/core/types.py" in names
    return sorted(name for name in names if not name.startswith(link.removesuffix(".pth")))


@pytest.mark.parametrize("parent", ["", "src/"])
@pytest.mark.parametrize(
    "files",
    [["data/words.txt", "helper.py", "my_task.py"], ["my_task/__init__.py", "my_task/data/words.txt"]],
    ids=["file", "package"],
)
def test_a_wheel_has_the_code_and_its_data_once_and_no_tests(parent, files):
    for name in [*(parent + name for name in files), "tests/test_it.py"]:
        file = Path("my_task", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("def load_environment(): ..." if file.stem in ("my_task", "__init__") else "")
    Path("my_task/pyproject.toml").write_text('[project]\nname = "my-task"\nversion = "1"\n')
    assert packed("my_task") == files


@pytest.mark.parametrize("folder", MODULE_FOLDERS, ids=lambda folder: folder.name)
def test_every_bundled_module_makes_a_wheel(folder):
    module = at(folder, "path")
    sources = {file.relative_to(module.top.parent).as_posix() for file in module.sources()}
    assert sources and sources <= set(packed(folder))
