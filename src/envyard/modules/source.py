"""What a module's code does, as far as its syntax tree tells. Comments and docstrings do not count."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_CLIENT = re.compile(
    r"(^|\.)((Async)?(Azure)?OpenAI|(Async)?Anthropic\w*|(Async)?InferenceClient|Chat(OpenAI|Anthropic))$"
    r"|^(litellm\.a?\w*completion|ollama\.\w+)$"
    r"|(genai|generativeai)\.(Client|GenerativeModel)$|JudgeRubric$|^(vf|verifiers)\..*Judge$"
)
_ASKING = re.compile(r"\.(completions|messages|responses)\.(create|parse)$")
_REQUEST = re.compile(r"(^|\.)(post|urlopen|request|Request)$")
_MODEL_PATH = re.compile(r"chat/completions|/v1/(completions|messages|responses)")


def code_of(files: Iterable[Path], functions: Collection[str] = ()) -> list[ast.AST]:
    """List the nodes of these files, and of the files beside them that they import.

    With `functions`, only those and what they use are listed, since a file of rewards may hold many.
    """
    paths, statements = list(files), list[ast.stmt]()
    for path in paths:
        with suppress(SyntaxError, ValueError):
            statements += (tree := ast.parse(path.read_bytes())).body
            beside = (path.parent.joinpath(*name.split(".")) for name in _imported(tree).values())
            modules = (module for each in beside for module in (each, each.parent) if module != path.parent)
            found = (file for each in modules for file in (Path(f"{each}.py"), each / "__init__.py"))
            paths += [file for file in dict.fromkeys(found) if file not in paths and file.is_file()]
    nodes = [node for each in _used(statements, functions) for node in ast.walk(each)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr) and _is_text(node.value)}
    return [node for node in nodes if node not in docstrings]


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def texts_in(code: Iterable[ast.AST]) -> list[str]:
    return [ast.literal_eval(node) for node in code if _is_text(node)]


def _used(statements: list[ast.stmt], functions: Collection[str]) -> list[ast.stmt]:
    if not functions:
        return statements
    wanted, used = set(functions), [each for each in statements if not _defined(each) and _imported(each)]
    while new := [each for each in statements if each not in used and wanted & _defined(each)]:
        used += new
        nodes = [node for each in new for node in ast.walk(each)]
        wanted |= {node.id for node in nodes if isinstance(node, ast.Name)}
        wanted |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return used


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    return {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _imported(*trees: ast.AST) -> dict[str, str]:
    """Map each imported name to its full path."""
    names: dict[str, str] = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
            names |= {each.asname or each.name: base + each.name for each in node.names}
    return names


def _called(code: list[ast.AST]) -> Iterator[str]:
    """List the full names of what is called or subclassed."""
    imported = _imported(*(node for node in code if isinstance(node, ast.Import | ast.ImportFrom)))
    for node in code:
        for target in [node.func] if isinstance(node, ast.Call) else getattr(node, "bases", ()):
            first, dot, rest = ast.unparse(target).partition(".")
            yield imported.get(first, first) + dot + rest


def calls_a_model(code: list[ast.AST]) -> bool:
    """Tell whether the code asks a model through a client of its own, which may cost money."""
    called = set(_called(code))
    if any(name.endswith("AgentEnv") for name in called):  # whose agent calls the gateway
        return False
    posts = any(map(_REQUEST.search, called)) and any(map(_MODEL_PATH.search, texts_in(code)))
    # Verifiers hands a module the policy's own client, and so there a call alone proves nothing.
    asks = any(map(_ASKING.search, called)) and not any(name.startswith("verifiers.") for name in called)
    return posts or asks or any(map(_CLIENT.search, called))
