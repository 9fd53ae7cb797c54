"""Files of a public repository at one commit, and the definitions in them."""

import ast
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Source:
    """One commit of `owner/name`, whose git directory is `owner+name` or `owner+name/repo` in a folder."""

    repositories: Path
    repository: str
    commit: str

    def other(self, repository: str, commit: str) -> "Source":
        """Return a commit of another repository in the same folder."""
        return Source(self.repositories, repository, commit)

    def read(self, path: str) -> bytes:
        """Return the content of a file."""
        folder = self.repositories / self.repository.replace("/", "+")
        if (folder / "repo").is_dir():
            folder /= "repo"
        shown = subprocess.run(["git", "-C", folder, "show", f"{self.commit}:{path}"], capture_output=True)
        if shown.returncode:
            raise FileNotFoundError(f"Cannot read {path} of {self.repository}: {shown.stderr.decode()}")
        return shown.stdout

    def records(self, path: str, count: int) -> list[dict[str, Any]]:
        """Return the first records of a JSON Lines file."""
        return [json.loads(line) for line in self.read(path).splitlines()[:count]]

    def code(self, path: str) -> str:
        """Return a Python file, or those code cells of a notebook that are plain Python."""
        text = self.read(path).decode()
        if not path.endswith(".ipynb"):
            return text
        cells = ("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
        return "\n".join(filter(_parses, cells))

    def constant(self, path: str, name: str) -> Any:
        """Return the literal that a file first assigns to a name, at any depth."""
        nodes = (node for node in ast.walk(ast.parse(self.code(path))) if isinstance(node, ast.Assign))
        return ast.literal_eval(next(node.value for node in nodes if name in _bound(node)))

    def definition(self, path: str, name: str) -> Any:
        """Run the top-level definition of a name, with all that it uses, and return its value."""
        return evaluate(extract(self.code(path), [name]), name)


def evaluate(code: str, name: str) -> Any:
    """Run code and return the value that it gives to a name."""
    scope: dict[str, Any] = {}
    exec(code, scope)
    return scope[name]


def extract(code: str, names: list[str]) -> str:
    """Return the top-level statements that define the names and all they use, without relative imports."""
    body = [node for node in ast.parse(code).body if not (isinstance(node, ast.ImportFrom) and node.level)]
    wanted = set(names)
    while True:
        kept = [node for node in body if _bound(node) & wanted]
        used = {name for node in kept for name in _free(node)}
        if used <= wanted:
            break
        wanted |= used
    for node in kept:
        if isinstance(node, ast.ImportFrom):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in wanted]
    return "\n\n".join(map(ast.unparse, kept)) + "\n"


def _bound(node: ast.stmt) -> set[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.Import() | ast.ImportFrom():
            return {alias.asname or alias.name.split(".")[0] for alias in node.names}
        case ast.Assign():
            return {target.id for target in node.targets if isinstance(target, ast.Name)}
        case ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.If() | ast.Try():
            imports = (child for child in node.body if isinstance(child, ast.Import | ast.ImportFrom))
            return {name for child in imports for name in _bound(child)}
    return set()


def _free(node: ast.stmt) -> set[str]:
    """Return the names that a statement reads and does not itself assign or take as parameters."""
    names = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    local |= {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
    return {name.id for name in names} - local


def _parses(code: str) -> bool:
    try:
        ast.parse(code)
    except SyntaxError:
        return False
    return True
