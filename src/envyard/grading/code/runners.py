"""Which runner a task's tests are written for, which tests it must find, and which may be skipped."""

import ast
import re
from collections.abc import Iterator

from envyard.grading.code.flow import Function, name_of
from envyard.grading.code.names import Names

_SKIPS = re.compile(r"skip(if|If|Unless|Test)?|SkipTest|importorskip|xfail|expectedFailure")
_MAIN = re.compile(r"\b(pytest|unittest)\.main\(|\bTextTestRunner\(|\bdoctest\.testmod\(")


def without_launchers(tree: ast.Module) -> list[ast.stmt]:
    """The statements, less those that start a runner. What `if __name__ == "__main__"` guards is run too.

    That is, unless it does no more than call tests, which their runner does better.
    """
    tests = {name.partition(".")[0] for name in tests_in(tree.body)}
    defined = {node.name: node for node in tree.body if isinstance(node, Function)}

    def launches(node: ast.AST, is_guarded: bool) -> bool:
        if not isinstance(node, ast.Expr) or not isinstance(call := node.value, ast.Call):
            return False
        if is_guarded and name_of(call.func) in tests and not call.args and not call.keywords:
            return True
        if name_of(call.func) == "main" and "main" not in defined:
            return bool(tests) or isinstance(call.func, ast.Attribute)
        return bool(tests and _MAIN.search(ast.unparse(defined.get(name_of(call.func), node))))

    body = []
    for node in tree.body:
        is_guard = isinstance(node, ast.If) and "'__main__'" in ast.dump(node.test)
        inner = node.body if isinstance(node, ast.If) and is_guard else [node]
        body += [each for each in inner if not launches(each, is_guard)]
    return body


def tests_in(body: list[ast.stmt]) -> list[str]:
    """The tests that are defined for a runner, as `test_name` or `Class.test_name`."""
    cases, found = case_classes(body), []
    deleted = {name_of(each) for node in body if isinstance(node, ast.Delete) for each in node.targets}
    for node in body:
        if _is_a_test(node):
            found.append(node.name)  # type: ignore[attr-defined]
        elif isinstance(node, ast.ClassDef) and node.name not in deleted:
            is_hidden = any(
                name_of(t) == "__test__" for each in node.body for t in getattr(each, "targets", ())
            )
            # One that no runner would find is listed too, so that it is not passed over in silence.
            if (
                node.name in cases or node.name.startswith("Test") or not _is_used(node, body)
            ) and not is_hidden:
                found += [f"{node.name}.{each.name}" for each in node.body if _is_a_test(each)]  # type: ignore[attr-defined]
    return found


def _is_used(node: ast.ClassDef, body: list[ast.stmt]) -> bool:
    return any(name_of(each) == node.name for other in body if other is not node for each in ast.walk(other))


def _is_a_test(node: ast.stmt) -> bool:
    if not isinstance(node, Function) or not node.name.startswith("test"):
        return False
    return all(name_of(getattr(each, "func", each)) != "fixture" for each in node.decorator_list)


def holds_tests(node: ast.ClassDef) -> bool:
    """Whether a class is for a runner, and not for the code to use."""
    is_a_case = any(
        name_of(base).startswith("Test") or name_of(base).endswith("TestCase") for base in node.bases
    )
    has_tests = any(isinstance(each, Function) and each.name.startswith("test") for each in node.body)
    return is_a_case or has_tests


def case_classes(body: list[ast.stmt]) -> set[str]:
    """The subclasses of unittest's TestCase."""
    cases = set[str]()
    for node in body:
        bases = [name_of(base) for base in node.bases] if isinstance(node, ast.ClassDef) else []
        if any(base.endswith("TestCase") or base in cases for base in bases):
            cases.add(node.name)  # type: ignore[attr-defined]
    return cases


def called_by_script(names: Names, tests: list[str]) -> set[str]:
    """The functions that are named like tests, but that the file runs itself or uses as helpers."""
    flow, called = names.flow, set()
    for call in flow.calls:
        if isinstance(call.func, ast.Name) and call.func.id in tests:
            function = flow.functions[call.func.id]
            is_a_helper = bool(call.args or call.keywords) and not function.decorator_list
            is_run = not any(isinstance(each, Function) for each in flow.around(call))
            called |= {function.name} if is_a_helper or is_run else set()
    return called


def runner_for(names: Names, tests: list[str]) -> str:
    """unittest for its own classes alone, pytest for any other tests, and none for a script."""
    cases = case_classes(names.flow.statements)
    uses_pytest = any(origin.startswith("pytest") for origin in names.libraries.values())
    if not tests and not cases:
        return ""
    return (
        "pytest" if uses_pytest or any(name.partition(".")[0] not in cases for name in tests) else "unittest"
    )


def may_be_skipped(names: Names) -> Iterator[str]:
    """The tests and classes that the task itself may skip, whatever the code does. "" stands for all."""
    flow = names.flow
    for node in flow.nodes:
        if not isinstance(node, ast.Name | ast.Attribute) or not _SKIPS.fullmatch(name_of(node)):
            continue
        holders = [node, *flow.around(node)]
        if not any(_depends_on_code(names, each) for each in holders):
            scopes = [each.name for each in reversed(holders) if isinstance(each, Function | ast.ClassDef)]
            yield next((name for name in reversed(scopes) if name.lower().startswith("test")), "")


def _depends_on_code(names: Names, node: ast.AST) -> bool:
    """Whether this node is a condition that the code can sway, or holds one."""
    if isinstance(node, ast.If | ast.While | ast.IfExp):
        node = node.test
    elif isinstance(node, ast.Try):
        return any(names.is_tainted(each) or "'solution'" in ast.dump(each) for each in node.body)
    elif not isinstance(node, ast.Call) or not _SKIPS.fullmatch(name_of(node.func)):
        return False
    flags = (each for used in names.flow.variables_in(node) for each in names.flow.aliases(used))
    setters = (holder for flag in flags for holder in _holders(names, flag) if isinstance(holder, ast.Try))
    return (
        names.is_tainted(node)
        or "'solution'" in ast.dump(node)
        or any(_depends_on_code(names, t) for t in setters)
    )


def _holders(names: Names, value: ast.AST) -> Iterator[ast.AST]:
    """The statements around an assigned value, which may be a literal that `Flow` has not indexed."""
    for node in names.flow.nodes:
        if isinstance(node, ast.Assign) and node.value is value:
            yield from names.flow.around(node)
