"""Finding the code in a reply, as models write it."""

import ast
import re
import textwrap
import warnings

from envyard.core.reasoning import without_reasoning

# A block that was cut off runs to the end. One fence does not close a longer one.
_BLOCK = re.compile(
    r"(?:^|(?<=[:.>]))[ \t]*(?P<fence>```+|~~~+)[ \t]*(?P<language>[^\s`]*)[^\n`]*\n"
    r"(?P<code>.*?)(?:^[ \t]*(?P=fence)[`~]*[ \t]*(?=$|<)|(?<=[^\s`\"'])(?P=fence)[ \t]*\Z|\Z)",
    re.DOTALL | re.MULTILINE,
)
_TAGS = re.compile(r"<(code|answer|solution)>\n?(.*?)(?:</\1>|\Z)|\[PYTHON\](.*?)\[/PYTHON\]", re.DOTALL)
_PYTHON = re.compile(r"(py(thon)?[\d.]*|pypy\d?)?", re.IGNORECASE)
_DEFINES = re.compile(r"^(?:(?:async )?def |class |import |from \S+ import |@\w)", re.MULTILINE)
_READS = re.compile(r"\binput\(|\bstdin\b|open\(0")
_MOST_LINES = 300  # of prose that is tried away from around code with no fence


def program_in(reply: str) -> str:
    """The last block that reads its input; or else the last that is Python at all."""
    blocks = list(map(textwrap.dedent, _blocks(reply)))
    sound = [block for block in blocks if _compiles(block)] or blocks
    at = max((at for at, block in enumerate(sound) if _READS.search(block)), default=len(sound) - 1)
    return sound[at]


def functions_in(reply: str, name: str | None, preamble: str) -> str:
    """The last block that defines the function, with the other blocks that define or import anything else.

    With a `preamble`, the reply may be just the body of the function that this ends with.
    """
    blocks = _blocks(reply)
    heading = re.compile(
        rf"^[ \t]*(?:(?:async )?def {re.escape(name or '')}\s*\(|{re.escape(name or '')}\s*=)", re.M
    )
    if preamble.strip() and name and not any(map(heading.search, blocks)):
        body = blocks[0] if blocks[0].lstrip("\n")[:1] in " \t" else textwrap.indent(blocks[0], "    ")
        return _without_prose(f"{preamble.rstrip()}\n{body}")
    blocks = list(map(textwrap.dedent, blocks))
    own = [block for block in blocks if name and heading.search(block)]
    main = next(
        (block for block in reversed(own) if len(own) == 1 or _compiles(block)), own[-1] if own else None
    )
    helpers = [
        b for b in blocks if b not in own and _DEFINES.search(b) and _compiles(b) and "assert " not in b
    ]
    if main is None:
        return "\n".join(helpers) or blocks[-1]
    at = blocks.index(main)
    return "\n".join(
        [*(b for b in helpers if b in blocks[:at]), main, *(b for b in helpers if b not in blocks[:at])]
    )


def _blocks(reply: str) -> list[str]:
    """At least one."""
    reply = reply.replace("\r\n", "\n")
    if "```" not in reply.partition("\n")[0] and _DEFINES.match(reply.lstrip("\n")) and _compiles(reply):
        return [reply]  # whatever its strings hold
    text = without_reasoning(reply)
    fenced = [found for found in _BLOCK.finditer(text) if found["code"].strip()]
    python = [found["code"] for found in fenced if _PYTHON.fullmatch(found["language"])]
    tagged = [found[2] or found[3] or "" for found in _TAGS.finditer(text)]
    return (
        python or [found["code"] for found in fenced] or [_without_prose(each) for each in tagged or [text]]
    )


def _without_prose(text: str) -> str:
    """The longest run of lines, from the first that looks like code, that is Python; or else all."""
    if text.lstrip("\n")[:1] in " \t" or _compiles(text):
        return text
    start = _DEFINES.search(text)
    code = text[start.start() if start else 0 :]
    # Only at a line that is not indented, so that no function loses its end.
    cuts = [len(code), *reversed([line.start() for line in re.finditer(r"(?<=\n)\S", code)])][:_MOST_LINES]
    return next((code[:cut] for cut in cuts if start and _compiles(code[:cut])), text)


def _compiles(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code, "solution.py", "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
