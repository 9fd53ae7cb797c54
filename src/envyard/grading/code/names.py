"""Who supplies each name that a task's tests use and do not define: Python, a library, or the reply."""

import ast
import builtins
import re
import sys
from collections import Counter
from functools import cached_property

from envyard.grading.code.flow import Flow, Function, arguments_of, name_of
from envyard.grading.code.prompt import Prompt

# Tests often forget to import these. The reply must not supply them, or it would judge itself.
_ALIASES = {
    "np": "numpy",
    "pd": "pandas",
    "plt": "matplotlib.pyplot",
    "nx": "networkx",
    "mock": "unittest.mock",
}
_ALIASES |= {name: name for name in ("numpy", "pandas", "scipy", "sympy", "pytest")}
_HELPERS = {
    name: f"{module}.{name}"
    for module, names in {
        "math": "isclose fabs sqrt isnan isinf isfinite inf nan pi floor ceil sin cos",
        "numpy": "allclose array_equal",
        "numpy.testing": "assert_allclose assert_array_equal assert_almost_equal assert_array_almost_equal",
        "pytest": "approx raises",
        "unittest": "TestCase",
        "unittest.mock": "patch Mock MagicMock mock_open",
        "collections": "Counter OrderedDict defaultdict deque namedtuple",
        "itertools": "permutations combinations",
        "copy": "deepcopy",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "datetime": "datetime timedelta",
        "io": "StringIO",
    }.items()
    for name in names.split()
}
_OF_DATETIME = {"datetime", "date", "time", "timedelta", "timezone", "tzinfo", "UTC"}  # names in the module
_OF_TYPING = {*"Any Callable Dict Iterable List Optional Sequence Set Tuple Union".split()}
_TESTS_OWN = re.compile(r"test|^check$|^main$|^expect|^set_?up|^tear_?down", re.IGNORECASE)
_BUILT_IN = {*vars(builtins), "exit", "quit", "__file__"}
# What tests call around the function that they test. Those from `len` on may also be that function.
_GLUE = (
    "print isinstance type range enumerate zip str int float bool list tuple set dict all any "
    "isclose allclose approx raises len round abs sorted"
).split()


class Names:
    """`code` has the names that the reply supplies, and `libraries` the dotted name behind each other one.

    `declared` are those that the task asks the reply for, and `implied` the imports that the tests forgot.
    """

    def __init__(self, flow: Flow, entry_point: str, prompt: Prompt) -> None:
        self.flow, self.prompt = flow, prompt
        self.entry_points = {entry_point, "candidate"} if entry_point else set()
        imported = {name for name, origin in flow.imports.items() if origin.partition(".")[0] == "solution"}
        of_the_prompt = (prompt.stubs | prompt.state) & {node.id for node in flow.loads}
        self.declared = self.entry_points | imported | of_the_prompt
        self.implied: dict[str, str] = {}
        uses: dict[str, list[ast.Name]] = {}
        for node in filter(flow.is_outside, flow.loads):
            uses.setdefault(node.id, []).append(node)
        self.code = set(self.declared)
        for name in uses.keys() - flow.imports.keys() - _BUILT_IN - self.declared:
            if origin := self._library_of(name, uses[name]):
                self.implied[name] = origin
            elif not name.startswith("__"):
                self.code.add(name)
        self.guessed = self._under_test((uses.keys() & _BUILT_IN - flow.imports.keys()) | self.implied.keys())
        self.code |= self.guessed
        self.implied = {name: origin for name, origin in self.implied.items() if name not in self.code}
        self.libraries = {
            n: origin for n, origin in (flow.imports | self.implied).items() if n not in self.code
        }
        self.doubtful = {name for name in self.code - self.declared if self._may_be_a_slip(name, uses[name])}

    @cached_property
    def classes(self) -> set[str]:
        """The code's classes, known by their capitals. An entry point must also be used as one."""
        flow = self.flow
        owners = (node.value for node in flow.nodes if isinstance(node, ast.Attribute))
        made = {name_of(getattr(each, "func", each)) for owner in owners for each in flow.aliases(owner)}
        called = {name_of(call.func) for call in flow.calls}
        capitals = {name for name in called if name[:1].isupper() and "_" not in name}
        return capitals - (self.entry_points - made)

    @cached_property
    def for_the_code(self) -> dict[str, ast.AST]:
        """What the tests define and never use themselves, and the prompt's variables that they set."""
        flow, own = self.flow, self.flow.statements[len(self.prompt.helpers) :]
        used = {node.id for node in flow.loads} | {
            node.arg for node in flow.nodes if isinstance(node, ast.arg)
        }
        found: dict[str, ast.AST] = {}
        for node in own:
            if isinstance(node, Function) and not node.decorator_list and not _TESTS_OWN.search(node.name):
                found |= {} if node.name in used or self.is_tainted(node) else {node.name: node}
            elif isinstance(node, ast.Assign) and name_of(node.targets[0]) in self.prompt.variables:
                found[name_of(node.targets[0])] = node
        for each in flow.nodes:
            for name in each.names if isinstance(each, ast.Global) else ():
                found |= {name: each} if name not in used or name in self.prompt.variables else {}
        return found

    def _library_of(self, name: str, uses: list[ast.Name]) -> str | None:
        holders = [self.flow.parent.get(use) for use in uses]
        attributes = {each.attr for each in holders if isinstance(each, ast.Attribute)}
        calls = [each for each in holders if isinstance(each, ast.Call) and each.func in uses]
        is_a_module = attributes and not calls and (name != "datetime" or attributes <= _OF_DATETIME)
        if is_a_module and (name in _ALIASES or name in sys.stdlib_module_names):
            return _ALIASES.get(name, name)
        if name in _OF_TYPING and not calls:
            return f"typing.{name}"
        if name == "isclose" and any(
            each.arg in ("atol", "rtol") for call in calls for each in call.keywords
        ):
            return "numpy.isclose"
        # A Counter that is made with no arguments is a class of the task's.
        if name == "Counter" and not all(call.args or call.keywords for call in calls):
            return None
        return _HELPERS.get(name)

    def _under_test(self, known: set[str]) -> set[str]:
        """Find the built-in and library names that the tests are about, such as `pow`."""
        calls = [call for call in self.flow.calls if getattr(call.func, "id", None) in known]
        # An assertion such as `assert pow(2, 3) == 8` would otherwise test Python itself.
        alone = {name_of(call.func) for call in calls if self._is_all_of_an_assertion(call)} - {*_GLUE}
        has_own = any(name_of(call.func) in self.flow.functions for call in self.flow.calls)
        if alone or self.code or has_own:
            return alone
        counts = Counter(name_of(call.func) for call in calls)
        rank = {name: _GLUE.index(name) if name in _GLUE else len(_GLUE) for name in counts}
        likely = (name for name in counts if rank[name] >= _GLUE.index("len") and "Error" not in name)
        return {*sorted(likely, key=lambda name: (rank[name], counts[name]))[-1:]}

    def _is_all_of_an_assertion(self, call: ast.Call) -> bool:
        holder = self.flow.parent.get(call)
        if isinstance(holder, ast.Compare) and holder.left is call:
            holder = self.flow.parent.get(holder)
        elif (
            isinstance(holder, ast.Call)
            and holder.args[:1] == [call]
            and name_of(holder.func) == "assertEqual"
        ):
            return len(self.flow.variables_in(holder)) == 2
        return isinstance(holder, ast.Assert) and len(self.flow.variables_in(holder.test)) == 1

    def _may_be_a_slip(self, name: str, uses: list[ast.Name]) -> bool:
        """Whether a reply that lacks this name may be right, because the tests misspell or forget it."""
        if name in self.guessed:
            return name in _GLUE
        if name[0].isupper() and not (name.isupper() and len(name) > 2 and self.declared):
            return False  # a class that the question asks for
        calls_another = any(getattr(call.func, "id", None) in self.code - {name} for call in self.flow.calls)
        return bool(self.declared) or (calls_another and not any(map(self.flow.is_called, uses)))

    def is_tainted(self, node: ast.AST) -> bool:
        """Whether a value depends on the reply."""
        return not self.code.isdisjoint(self.flow.outside_names(node))

    def is_codes(self, node: ast.AST) -> bool:
        """Whether this is a name of the reply's, an attribute of one, or a variable that holds such."""
        for each in self.flow.aliases(node):
            while isinstance(each, ast.Attribute):
                each = each.value
            if self.flow.is_outside(each) and name_of(each) in self.code:
                return True
        return False

    def library_path(self, node: ast.AST) -> str | None:
        """The dotted name of what this stands for in a library, such as `numpy.allclose`."""
        if isinstance(node, ast.Attribute):
            return (owner := self.library_path(node.value)) and f"{owner}.{node.attr}"
        return self.libraries.get(name_of(node)) if self.flow.is_outside(node) else None

    def given_to_code(self, call: ast.Call) -> list[ast.expr]:
        """The arguments of a call that the reply's code gets, if any."""
        arguments = arguments_of(call)
        if self.is_tainted(call.func):
            return arguments
        passed = [at for at, each in enumerate(arguments) if self.is_codes(each)]  # as to assertRaises or map
        return arguments[passed[0] + 1 :] if passed else []
