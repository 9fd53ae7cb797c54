"""The code that comes before the reply's: which of it helps the tests, and which the reply is to finish."""

import ast
import re
import warnings
from typing import NamedTuple

from envyard.grading.code.flow import Function, name_of


class Prompt(NamedTuple):
    source: str  # as valid Python
    helpers: list[ast.stmt]  # what the tests need of it
    stubs: set[str]  # the functions and classes that the reply is to finish
    state: set[str]  # the variables and exceptions that the code owns
    variables: set[str]  # all that it assigns
    imported: set[str]  # the top-level packages


def read_prompt(prompt: str, tests: list[ast.stmt], tests_source: str, entry_point: str) -> Prompt:
    """A prompt may stop after a function's first line. One that is no Python even so has no helpers."""
    indent = re.match(r"[ \t]*", prompt.rstrip().rpartition("\n")[2])[0]  # type: ignore[index]
    for source in (prompt, f"{prompt.rstrip()}\n{indent}    pass", ""):
        if tree := parsed(source):
            break
    assert tree
    defined = [node for node in tree.body if isinstance(node, Function | ast.ClassDef)]
    stubs = {node.name for node in defined if _is_a_stub(node) or node.name == entry_point}
    state = {name for node in tree.body if _is_state(node) for name in _bound_by(node)}
    variables = {name for node in tree.body if isinstance(node, ast.Assign) for name in _bound_by(node)}
    imports = (node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom))
    modules = (getattr(node, "module", None) or alias.name for node in imports for alias in node.names)
    others = [node for node in tree.body if not _bound_by(node) & (stubs | state)]
    return Prompt(
        source,
        _needed(others, tests, tests_source),
        stubs,
        state,
        variables,
        {name.partition(".")[0] for name in modules},
    )


def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_a_stub(node: ast.AST) -> bool:
    body: list[ast.stmt] = getattr(node, "body", [])
    if isinstance(node, ast.ClassDef):
        return any(isinstance(each, Function) and _is_a_stub(each) for each in body)
    return all(
        isinstance(each, ast.Pass)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        or (isinstance(each, ast.Raise) and "NotImplemented" in ast.dump(each))
        for each in body
    )


def _is_state(node: ast.stmt) -> bool:
    """Whether it defines an exception, or a variable that starts out empty or as a library's object."""
    if isinstance(node, ast.ClassDef):
        return any(name_of(base).endswith(("Error", "Exception", "Warning")) for base in node.bases)
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else None
    if isinstance(value, ast.Call):
        return name_of(value.func) not in ("float", "int", "compile", "namedtuple")
    return value is not None and ast.unparse(value) in ("[]", "{}", "0", "None", "False")


def _bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, Function | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign):
        node = ast.Expr(ast.Tuple(node.targets))
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}


def _needed(statements: list[ast.stmt], tests: list[ast.stmt], source: str) -> list[ast.stmt]:
    """The statements that define what the tests use, and what that uses in turn."""
    if not statements:
        return []
    bound = {node: _bound_by(node) for node in statements}
    own = {name for node in tests if not isinstance(node, ast.Assert) for name in _bound_by(node)}
    wanted, needed = set(re.findall(r"(?<![\w.])[^\W\d]\w*", source)) - own, set[ast.stmt]()
    while more := [node for node in statements if node not in needed and bound[node] & wanted]:
        needed.update(more)
        wanted.update(each.id for node in more for each in ast.walk(node) if isinstance(each, ast.Name))
    if any(not isinstance(node, ast.Import | ast.ImportFrom) for node in needed):
        needed.update(node for node in statements if "*" in bound[node])
    return [node for node in statements if node in needed]
