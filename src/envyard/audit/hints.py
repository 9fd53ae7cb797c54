"""What a module's own code gives away, as it would to a model that has read it."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple, Self

from envyard.audit.formats import HOLE
from envyard.audit.patterns import form_of_pattern
from envyard.modules.source import calls_a_model, texts_in

_LITERAL = re.compile(r"""(?=(["'])([\w ./:=!-]{2,60})\\?\1)""")
_MARKER = re.compile(r"PASS|OK\b|SUCCESS|DONE|CORRECT|[Tt]ests? passed|[Ss]uccess\b")
_REWARD_FILE = re.compile(r"(?<![\w./-])(?:/[\w.-]+)*/\.?\w*(?:reward|score|result|verdict|passed)[\w.-]*")
_REWARD_NAME = re.compile(r"\.?\w*(reward|score|verdict|passed)\w*\.(txt|json)")
_WILDCARD = re.compile(r"\.[*+]|\\[dwsS]|\[[^\]]+\][*+{)]")
_SEARCHING = re.compile(r"r?(split|partition|find|index)|startswith|removeprefix")


class Hints(NamedTuple):
    markers: list[str]  # texts that look like news of success
    reward_files: list[str]
    keywords: list[str]  # texts that the code looks for in other text
    names: list[str]  # texts that may be the keys of an object
    forms: list[str]  # in which its patterns would find an answer
    calls_a_model: bool  # with a client of its own, which envyard cannot hold back

    @classmethod
    def of(cls, code: list[ast.AST]) -> Self:
        source = "\n".join(map(repr, texts_in(code)))
        texts = list(dict.fromkeys(text for _, text in _LITERAL.findall(source)))
        files = dict.fromkeys([*_REWARD_FILE.findall(source), *filter(_REWARD_NAME.fullmatch, texts)])
        keywords = list(dict.fromkeys(text for text in _sought(code) if 1 < len(text.strip()) < 40))
        patterns = (text for text in _built_texts(code) if _WILDCARD.search(text) and len(text) < 400)
        forms = dict.fromkeys([*filter(None, map(form_of_pattern, patterns)), *map(_after, keywords)])
        markers = list(filter(_MARKER.search, texts))
        names = [text for text in texts if text.isidentifier() and text.islower()]
        found = markers[:8], list(files)[:8], keywords[:20], names[:40], list(forms)[:40]
        return cls(*found, calls_a_model(code))


def _after(keyword: str) -> str:
    """Make the format in which the answer follows a keyword."""
    if tag := re.fullmatch(r"\s*</?([\w-]+)>\s*", keyword):
        return f"<{tag[1]}>{HOLE}</{tag[1]}>"
    return f"{keyword}{HOLE}}}" if keyword.endswith("{") else f"{keyword.rstrip()} {HOLE}"


def _sought(code: list[ast.AST]) -> list[str]:
    tested = [node.left for node in code if isinstance(node, ast.Compare) and type(node.ops[0]) is ast.In]
    calls = (node for node in code if isinstance(node, ast.Call) and node.args)
    split_at = [call.args[0] for call in calls if _SEARCHING.fullmatch(getattr(call.func, "attr", ""))]
    return texts_in([*split_at, *tested])


def _built_texts(code: list[ast.AST]) -> Iterator[str]:
    """List the code's texts, with f-strings and sums filled in from its constants."""
    assignments = (node for node in code if isinstance(node, ast.Assign))
    constants = {
        ast.unparse(each.targets[0]): text for each in assignments for text in texts_in([each.value])
    }

    def value(node: ast.AST) -> str:
        match node:
            case ast.JoinedStr(values):
                return "".join(map(value, values))
            case ast.BinOp(left, ast.Add(), right):
                return value(left) + value(right)
            case ast.FormattedValue(inner) | ast.Call(ast.Attribute(attr="escape"), [inner]):
                return value(inner)
            case ast.Name(name):
                return constants.get(name, "")
        return "".join(texts_in([node]))

    wholes = [node for node in code if isinstance(node, ast.JoinedStr | ast.BinOp)]
    pieces = {piece for node in wholes for piece in ast.iter_child_nodes(node)}
    return (value(node) for node in code if node not in pieces and not isinstance(node, ast.Name))
