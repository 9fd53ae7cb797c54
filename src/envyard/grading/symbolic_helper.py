"""The helper process: a line of JSON with two answers in, "yes" or "no" out."""

import json
import signal
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify.grader import sympy_expr_eq

from envyard.grading.limits import cpu_limit

CPU_SECONDS = 1.0
_LARGEST_EXPONENT = 100_000

# math-verify's own reader would strip the m from 2m as a unit, and passes some text to Python's eval.
_READING = NormalizationConfig(
    basic_latex=True, malformed_operators=True, nits=True, units=False, boxed="none"
)
_KEEPING_CASE = ConversionConfig(lowercase_symbols=False)


@lru_cache(maxsize=1024)
def _read(text: str) -> Any:
    return latex2sympy(text, normalization_config=_READING, conversion_config=_KEEPING_CASE)


def _is_vast(value: Any) -> bool:
    """Whether it holds a power or a factorial that could not be worked out. The innermost are met first."""
    for part in sympy.postorder_traversal(value):
        size = part.args[-1] if isinstance(part, (sympy.Pow, sympy.factorial)) else None
        if size is not None and size.is_number and abs(size.evalf(3)) > _LARGEST_EXPONENT:
            return True
    return False


def _equal(pred_text: str, gold_text: str) -> bool:
    pred, gold = _read(pred_text), _read(gold_text)
    if _is_vast(pred) or _is_vast(gold):
        return bool(pred == gold)
    if all(isinstance(value, sympy.Expr) and value.is_number for value in (pred, gold)):
        # This spares simplifying most wrong answers, and math-verify takes any two tiny numbers for equal.
        with suppress(TypeError):
            one, other = pred.evalf(30, maxn=200), gold.evalf(30, maxn=200)
            if abs(one - other) > 1e-5 * abs(other) + (0 if other else 1e-100):
                return False
    return bool(sympy_expr_eq(gold, pred, 6, 15, allow_set_relation_comp=True))


def _set_last_resort() -> None:
    """Have the kernel end this process, if C code ignores `cpu_limit`."""
    with suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time() + CPU_SECONDS) + 2, hard))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    replies, sys.stdout = sys.stdout, sys.stderr
    _equal(r"\frac{(x+1)^2}{\sqrt{4}}", r"x + \frac{x^2+1}{2}")  # so that no answer pays for lazy imports
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        _set_last_resort()
        try:
            with cpu_limit(CPU_SECONDS):
                verdict = _equal(*json.loads(line))
        except MemoryError:  # which may be the machine's: a new helper will tell
            raise
        except Exception:  # what does not parse is not the gold answer
            verdict = False
        print("yes" if verdict else "no", file=replies, flush=True)


if __name__ == "__main__":
    main()
