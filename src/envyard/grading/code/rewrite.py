"""Small changes to a task's tests, which count each assertion and keep the code from swaying them.

The functions that they call, such as `__checked__`, are in `sandbox/jobs/testing.py`.
"""

import ast
from collections.abc import Iterator

from envyard.grading.code.flow import Function, arguments_of, is_assertion, name_of
from envyard.grading.code.names import Names
from envyard.grading.code.runners import holds_tests

_ONLY_LOOKS = {"len", "list", "tuple", "id", "str", "repr", "print", "isinstance", "type"}


def rewrite(names: Names, body: list[ast.stmt], tolerance: float | None, is_shared: bool) -> int:
    """Change the tests' statements in place, and give the number of assertions that count as tests."""
    flow = names.flow
    wrappers: list[tuple[ast.AST, str, tuple[object, ...]]] = [
        (n, "__copy__", ()) for n in _inputs_to_copy(names)
    ]
    if is_shared:
        wrappers += [(node, "__checked__", (is_a_result,)) for node, is_a_result in _judged(names).items()]
    gifts = list(_gifts(names, body)) if is_shared else []
    for node, function, arguments in wrappers:
        _replace(flow.parent[node], node, _call(function, node, *arguments))
    for node in flow.loads:
        if node.id == "__name__":  # so that `patch(f"{__name__}.helper")` reaches the code
            _replace(flow.parent[node], node, ast.copy_location(ast.Constant("solution"), node))
    for call in flow.calls:
        if (
            names.library_path(call.func) == "sys.exit"
            or getattr(call.func, "id", "") in {"exit", "quit"} - names.code
        ):
            call.func = ast.copy_location(ast.Name("__leave__", ast.Load()), call)
    for name, node in gifts:
        statements = _statements_around(flow.parent.get(node), node) or body
        share = ast.Expr(_call("__share__", node, ast.Name(name, ast.Load()), first=name))
        statements.insert(
            statements.index(node) + 1, ast.fix_missing_locations(ast.copy_location(share, node))
        )
    for node in flow.nodes if tolerance is not None else ():
        if isinstance(node, ast.Assert) and _is_an_equation(test := node.test):
            node.test = _call("__close__", test.left, *test.comparators, tolerance)  # type: ignore[attr-defined]
    return _count(body)


def _call(function: str, node: ast.AST, *more: object, first: str | None = None) -> ast.Call:
    """`function(node, *more)`, at the node's place in the source."""
    values = [first or node, *more]
    arguments = [v if isinstance(v, ast.expr) else ast.copy_location(ast.Constant(v), node) for v in values]  # type: ignore[arg-type]
    name = ast.copy_location(ast.Name(function, ast.Load()), node)
    return ast.copy_location(ast.Call(name, arguments, []), node)


def _replace(holder: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(holder):
        if value is old:
            setattr(holder, field, new)
        elif isinstance(value, list):
            value[:] = [new if each is old else each for each in value]


def _statements_around(holder: ast.AST | None, node: ast.AST) -> list[ast.stmt] | None:
    lists = (value for _, value in ast.iter_fields(holder) if isinstance(value, list)) if holder else ()
    return next((each for each in lists if node in each), None)


def _is_an_equation(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and [type(op) for op in node.ops] == [ast.Eq]


def _count(body: list[ast.stmt]) -> int:
    """Make a test of each assertion, or block of them, at the top or in `check`."""
    count = 0
    for statements in (body, *(node.body for node in body if getattr(node, "name", "") == "check")):  # type: ignore[attr-defined]
        for at, node in enumerate(statements):
            is_block = isinstance(node, ast.For | ast.While | ast.With | ast.Try | ast.If)
            is_plain = isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant)
            if is_plain or (is_block and any(isinstance(each, ast.Assert) for each in ast.walk(node))):
                item = ast.withitem(_call("__one_test__", node, first=str(count)))
                statements[at], count = ast.copy_location(ast.With([item], [node]), node), count + 1
    return count


def _judged(names: Names) -> dict[ast.AST, bool]:
    """The values that may come from the code and are then judged, and whether each is a call's result."""
    flow, judged = names.flow, dict[ast.AST, bool]()
    given = {
        flow.variable(v)
        for call in flow.calls
        for a in names.given_to_code(call)
        for v in flow.variables_in(a)
    }
    for node in flow.nodes:
        operands: list[ast.expr] = []
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
            operands = [node.left, node.right]
        elif isinstance(node, ast.Call) and is_assertion(node):
            operands = arguments_of(node)
        for each in operands:
            if names.is_tainted(each) or any(flow.variable(v) in given for v in flow.variables_in(each)):
                judged[each] = False
    return judged | {call: True for call in flow.calls if names.is_tainted(call.func)}


def _gifts(names: Names, body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    """List the tests' names that the code must see, each with the statement that defines it."""
    flow, wanted = names.flow, names.for_the_code
    is_one_file = not any(origin.partition(".")[0] == "solution" for origin in flow.imports.values())
    for node in body:
        is_a_class = isinstance(node, ast.ClassDef) and is_one_file and not holds_tests(node)
        if is_a_class or (isinstance(node, Function) and node.name in wanted):
            yield node.name, node  # type: ignore[attr-defined]
    for each in flow.nodes:
        for target in each.targets if isinstance(each, ast.Assign) else ():
            name = getattr(target, "id", "")
            if name in wanted and flow.variable(target)[0] is None and each not in names.prompt.helpers:
                yield name, each  # type: ignore[misc]


def _inputs_to_copy(names: Names) -> Iterator[ast.expr]:
    """The arguments from which the tests go on to work out what they expect, and which they never look at.

    In `assert order(xs) == sorted(xs)`, code that empties `xs` and returns it would otherwise pass.
    """
    flow = names.flow
    for call in flow.calls:
        if not names.is_codes(call.func) or isinstance(flow.parent[call], ast.Expr):
            continue
        for argument in arguments_of(call):
            if isinstance(argument, ast.Name) and flow.is_variable(argument):
                later = _later_uses(names, argument)
                if later and all(_works_out_the_expected(names, use) for use in later):
                    yield argument


def _later_uses(names: Names, argument: ast.Name) -> list[ast.expr]:
    """List a variable's later uses, if it is given a new value each time round."""
    flow = names.flow
    statement = next(each for each in flow.around(argument) if isinstance(each, ast.stmt))
    holder = flow.parent.get(statement)
    block = _statements_around(holder, statement) or flow.statements
    at = block.index(statement)

    def binds(node: ast.AST) -> bool:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        return any(name_of(each) == argument.id for target in targets if target for each in ast.walk(target))

    if isinstance(holder, ast.For | ast.While) and not any(map(binds, [holder, *block[:at]])):
        return []
    end = next((n for n in range(at + 1, len(block)) if binds(block[n])), len(block))
    # An assertion's message is left out.
    parts = (node.test if isinstance(node, ast.Assert) else node for node in block[at:end])
    used = (each for part in parts for each in flow.variables_in(part))
    return [each for each in used if name_of(each) == argument.id and each is not argument]


def _works_out_the_expected(names: Names, use: ast.AST) -> bool:
    flow = names.flow
    holders = [each for each in flow.around(use) if not isinstance(each, ast.Starred | ast.keyword)]
    user = holders[0]
    if isinstance(user, ast.Call):
        if is_assertion(user) or name_of(user.func) in _ONLY_LOOKS or names.is_codes(user.func):
            return False
    elif not isinstance(user, ast.comprehension) and not _is_reversal(user):
        return False
    for each in holders:
        if isinstance(each, ast.Assign):
            return name_of(each.targets[0]).startswith(("expect", "want"))
        if isinstance(each, ast.Compare) or is_assertion(each):
            is_equality = _is_an_equation(each) or name_of(getattr(each, "func", each)).endswith("Equal")
            return names.is_tainted(each) and (is_equality or names.is_tainted(user))
    return False


def _is_reversal(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and ast.unparse(node.slice) == "::-1"
