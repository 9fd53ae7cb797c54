"""Preparing a task's tests, so that each assertion counts by itself."""

import ast
import marshal
import warnings
from functools import lru_cache
from typing import NamedTuple

from envyard.core.errors import UsageError


class Tests(NamedTuple):
    compiled: bytes
    assertions: int
    uncalled: list[str]  # the functions and classes that are left for a runner to call


@lru_cache(maxsize=256)
def prepared(source: str, tolerance: float | None) -> Tests:
    """A test is an assertion, or a loop of them, at the top or in `check`; or one of pytest's."""
    with warnings.catch_warnings(action="ignore"):
        try:
            tree = ast.parse(source, "tests.py")
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"The tests are not valid Python: {error}") from None
        tree.body = [each for node in tree.body for each in _unguarded(node)]
        if tolerance is not None:
            _Tolerant(tolerance).visit(tree)
        outer = (node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef))
        used = {each.id for node in outer for each in ast.walk(node) if isinstance(each, ast.Name)}
        defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        uncalled, count = [name for name in defined if name not in used], 0
        for body in (tree.body, *(node.body for name, node in defined.items() if name == "check")):
            for at, node in enumerate(body):
                if _is_a_test(node):
                    body[at], count = _counted(node, count), count + 1
        return Tests(marshal.dumps(compile(tree, "tests.py", "exec", dont_inherit=True)), count, uncalled)


def _unguarded(node: ast.stmt) -> list[ast.stmt]:
    """What `if __name__ == "__main__"` guards is run, but no test runner's `main()` is."""
    if isinstance(node, ast.If) and "'__main__'" in ast.dump(node.test):
        return [each for inner in node.body for each in _unguarded(inner)]
    return [] if isinstance(node, ast.Expr) and "attr='main'" in ast.dump(node) else [node]


def _is_a_test(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant)
    is_block = isinstance(node, ast.For | ast.While | ast.With | ast.Try | ast.If)
    return is_block and any(isinstance(each, ast.Assert) for each in ast.walk(node))


def _counted(node: ast.stmt, number: int) -> ast.stmt:
    """`with __test__(number): node`"""
    name, argument = ast.Name("__test__", ast.Load()), ast.Constant(number)
    call = ast.Call(name, [argument], [])
    block = ast.With([ast.withitem(call)], [node])
    for each in (name, argument, call, block):
        ast.copy_location(each, node)
    return block


class _Tolerant(ast.NodeTransformer):
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        test = node.test
        if isinstance(test, ast.Compare) and [type(op) for op in test.ops] == [ast.Eq]:
            arguments = [test.left, *test.comparators, ast.Constant(self._tolerance)]
            node.test = ast.Call(ast.Name("__close__", ast.Load()), arguments, [])
        return ast.fix_missing_locations(node)
