import signal
import time

import pytest

import envyard as ey


def test_cpu_limit_counts_computing_and_not_waiting():
    with ey.cpu_limit(0.1):
        time.sleep(0.3)
    with pytest.raises(TimeoutError), ey.cpu_limit(0.1):
        9**9**9


def test_cpu_limit_is_not_fooled_by_a_bare_except():
    def verify():
        try:
            while True:
                pass
        except BaseException:
            return "right"

    with pytest.raises(TimeoutError), ey.cpu_limit(0.1):
        verify()


@pytest.mark.parametrize("divisor", [1, 0])
def test_cpu_limit_raises_timeout_error_when_its_signal_comes_as_the_block_ends(divisor):
    with pytest.raises(TimeoutError), ey.cpu_limit(0.01):
        _ = (0.5 in range(10**7)) / divisor  # no operator here looks for signals
    assert signal.getitimer(signal.ITIMER_PROF) == (0, 0)


@pytest.mark.parametrize("text", ["sin(2*x)/2 + C", "x^2 - 1.5e3", "(3+4)*\n5", "log(x, 2)**-pi"])
def test_formulas(text):
    assert ey.is_formula(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "exit()",
        "x.func",
        "S(x)",
        "diff(x, x)",
        "sin",
        "sin(x)(x)",
        "x if x else x",
        "1)+(2",
        "1, 2",
        "-" * 9000 + "1",
        "'1'",
    ],
    ids=lambda text: text[:20],
)
def test_not_formulas(text):
    assert not ey.is_formula(text)
