"""How values flow through a task's tests: which variables and outside names each expression depends on."""

import ast
from collections import defaultdict
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Variable = tuple[ast.AST | None, str]  # the outermost function that it belongs to, and its name

_ADDS = ("append", "appendleft", "extend", "add", "insert", "update", "setdefault")
_LITERAL = (ast.List, ast.Tuple, ast.Set)


class Flow:
    """An index of statements. It knows every value that a variable is given, but not in what order."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self.statements = statements
        self.nodes: list[ast.AST] = []  # in the order of the source, less constants
        self.parent: dict[ast.AST, ast.AST] = {}
        self.sources = defaultdict[Variable, list[ast.AST]](list)
        self.imports: dict[str, str] = {}  # the dotted name that each imported name stands for
        self._scope: dict[ast.AST, ast.AST | None] = {}
        self._bound: set[Variable] = set()
        self._globals: set[Variable] = set()
        self._used: dict[ast.AST, list[ast.expr]] = {}
        self._variables: dict[ast.AST, Variable] = {}
        self._aliases: dict[Variable, list[ast.AST]] = {}
        self._depends: dict[Variable, frozenset[str]] = {}
        for statement in statements:
            self._index(statement, None)
        self._bound = {
            (None, name) if (scope, name) in self._globals else (scope, name) for scope, name in self._bound
        }
        self.loads = [
            node for node in self.nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Load
        ]
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.functions = {node.name: node for node in self.nodes if isinstance(node, Function)}
        for node in self.nodes:
            self._note_sources(node)

    def _index(self, node: ast.AST, scope: ast.AST | None) -> list[ast.expr]:
        """Record a node and all below it, and give the variables that it reads."""
        self.nodes.append(node)
        self._scope[node] = scope
        used = self._used[node] = []
        if isinstance(node, ast.Name):
            used.append(node) if type(node.ctx) is ast.Load else self._bound.add((scope, node.id))
            return used
        self._note_binding(node, scope)
        inner = scope or node if isinstance(node, Function) else scope
        for child in ast.iter_child_nodes(node):
            if child._fields and not _is_literal(child):
                self.parent[child] = node
                used += self._index(child, inner)
        if _is_own_attribute(node):
            used[:] = [node]  # type: ignore[list-item]
        return used

    def _note_binding(self, node: ast.AST, scope: ast.AST | None) -> None:
        name = None
        if isinstance(node, Function | ast.ClassDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar):
            name = None if isinstance(self.parent.get(node), ast.ClassDef) else node.name
        elif isinstance(node, ast.arg):
            name = node.arg
        elif isinstance(node, ast.Global):
            self._globals |= {(scope, each) for each in node.names}
        elif isinstance(node, ast.alias):
            name = node.asname or node.name.partition(".")[0]
            module = getattr(self.parent[node], "module", None)
            self.imports[name] = f"{module}.{node.name}" if module else node.name if node.asname else name
            return
        if name:
            self._bound.add((scope, name))

    def _note_sources(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                self._assign(target, node.value)
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            self._assign(node.target, node.iter)
        elif isinstance(node, ast.withitem) and node.optional_vars:
            self._assign(node.optional_vars, node.context_expr)
        elif isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) and node.value:
            function = next(each for each in self.around(node) if isinstance(each, Function | ast.Lambda))
            if isinstance(function, Function):
                self.sources[self._variable(function, function.name)].append(node.value)
        elif isinstance(node, ast.arg) and node.arg in self.functions:  # a fixture
            self.sources[self.variable(node)] = self.sources[None, node.arg]
        elif isinstance(node, ast.Call):
            self._note_arguments(node)

    def _note_arguments(self, call: ast.Call) -> None:
        is_own = isinstance(call.func, ast.Name) or _is_own_attribute(call.func)
        if is_own and (function := self.functions.get(name_of(call.func))):
            parameters = [each for each in function.args.args if each.arg not in ("self", "cls")]
            for parameter, value in zip(parameters, call.args, strict=False):
                self.sources[self.variable(parameter)].append(value)
            for keyword in call.keywords:
                self.sources[self._scope[function] or function, keyword.arg or ""].append(keyword.value)
        elif isinstance(call.func, ast.Attribute) and call.func.attr in _ADDS:
            for value in call.args:
                self._assign(call.func.value, value)
        elif name_of(call.func) == "parametrize" and isinstance(test := self.parent[call], Function):
            for parameter in test.args.args:
                self.sources[self.variable(parameter)] += call.args[1:2]

    def _assign(self, target: ast.AST, value: ast.AST) -> None:
        if isinstance(target, ast.Name) or _is_own_attribute(target):
            variable = self.variable(target)
            if isinstance(self.parent.get(self.parent.get(target, target)), ast.ClassDef):
                self.sources[None, name_of(target)].append(value)
            self.sources[variable].append(value)
        elif isinstance(target, ast.Tuple | ast.List):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            is_paired = is_paired and isinstance(self.parent.get(value), ast.Assign)
            for at, each in enumerate(target.elts):
                self._assign(each, value.elts[at] if is_paired else value)  # type: ignore[attr-defined]
        elif isinstance(target, ast.Subscript | ast.Attribute | ast.Starred):
            self._assign(target.value, value)

    def variable(self, node: ast.AST) -> Variable:
        """The variable that a name or a parameter stands for. `self.x` is one variable for all the tests."""
        if node not in self._variables:
            is_own = isinstance(node, ast.Attribute)
            self._variables[node] = (None, name_of(node)) if is_own else self._variable(node, name_of(node))
        return self._variables[node]

    def _variable(self, node: ast.AST, name: str) -> Variable:
        scope = self._scope.get(node)
        return (scope, name) if (scope, name) in self._bound else (None, name)

    def is_outside(self, node: ast.AST) -> bool:
        """Whether this is a name that the tests do not bind, unless by an import."""
        return isinstance(node, ast.Name) and self.variable(node) not in self._bound

    def is_variable(self, node: ast.AST) -> bool:
        return _is_own_attribute(node) or (isinstance(node, ast.Name) and not self.is_outside(node))

    def variables_in(self, node: ast.AST) -> list[ast.expr]:
        return self._used.get(node, [])

    def outside_names(self, node: ast.AST) -> set[str]:
        """The imported and undefined names on which a value depends, through any number of variables."""
        names = set[str]()
        for each in self.variables_in(node):
            names |= {name_of(each)} if self.is_outside(each) else self._names_behind(self.variable(each))
        return names

    def _names_behind(self, variable: Variable) -> frozenset[str]:
        if variable not in self._depends:
            used = (each for value in self.values_of(variable) for each in self.variables_in(value))
            self._depends[variable] = frozenset(name_of(each) for each in used if self.is_outside(each))
        return self._depends[variable]

    def values_of(self, variable: Variable) -> Iterator[ast.AST]:
        """List the values assigned to a variable, and to the variables in those values in turn."""
        seen, waiting = {variable}, [variable]
        while waiting:
            for value in self.sources.get(waiting.pop(), ()):
                yield value
                new = {self.variable(each) for each in self.variables_in(value)} - seen
                seen |= new
                waiting += new

    def aliases(self, node: ast.AST) -> list[ast.AST]:
        """A value itself; or for a variable, what it is given, through any other variables."""
        if not self.is_variable(node):
            return [node]
        if (variable := self.variable(node)) not in self._aliases:
            found, seen = [node], set()
            for each in found:
                if self.is_variable(each) and self.variable(each) not in seen:
                    seen.add(self.variable(each))
                    found += self.sources.get(self.variable(each), ())
            self._aliases[variable] = [each for each in found if not self.is_variable(each)]
        return self._aliases[variable]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold this one, from the inside out."""
        while node in self.parent:
            yield (node := self.parent[node])

    def is_called(self, node: ast.AST) -> bool:
        return getattr(self.parent.get(node), "func", None) is node


def name_of(node: ast.AST) -> str:
    """The last word of a name, an attribute or a parameter; or nothing."""
    return getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None) or ""


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*(getattr(each, "value", each) if type(each) is ast.Starred else each for each in call.args)] + [
        keyword.value for keyword in call.keywords
    ]


def is_assertion(node: ast.AST) -> bool:
    """Whether this is an `assert`, or a call such as `self.assertEqual`."""
    return isinstance(node, ast.Assert) or (
        isinstance(node, ast.Call) and name_of(node.func).startswith("assert")
    )


def _is_own_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls")


def _is_literal(node: ast.AST) -> bool:
    kind = type(node)
    if kind in _LITERAL:
        return all(map(_is_literal, node.elts))  # type: ignore[attr-defined]
    if kind is ast.Dict:
        return all(map(_is_literal, [*node.keys, *node.values]))  # type: ignore[attr-defined]
    return kind is ast.Constant or (kind is ast.UnaryOp and type(node.operand) is ast.Constant)  # type: ignore[attr-defined]
