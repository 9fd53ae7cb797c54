import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, needs_data

import envyard as ey
from envyard.grading import symbolic


@pytest.fixture
def exact_only(monkeypatch):
    monkeypatch.setattr(symbolic, "equal", lambda *forms: pytest.fail(f"{forms} went to sympy"))


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{33}" + " and so on." * 1000,
        r"$\fbox{33}$",
        r"\boxed {\textbf{033}}",
        r"\boxed 33",
        r"\boxed{\boxed{33}}",
        r"\boxed{m+n = 33}",
        r"Put it in \boxed{}: \boxed{33}, as \boxed{} asks.",
        "<answer>\n33\n</answer>",
        r"<answer>It is \boxed{33}.</answer>",
        "Answer: 33",
        "answer: 33\nI hope that helps, with 2 more lines.",
        "**Answer:** 33.",
        "**Answer: 33**",
        "**Answer**: **33**.",
        r"Answer: \(33\).",
        "So we are done. Answer: $33$",
        "### Final Answer:\n\n\\[\n33\n\\]",
        "The final answer is:\n\\[\n\\boxed{33}\n\\]",
        "Answer:\n$$\n\\boxed{33}\n$$",
        "Final Answer: The final answer is $33$. I hope it is correct.",
        "Answer: 33 ways",
        "Answer: The number of ways is 33.",
        "\\boxed{33}\n\n**Answer:** There are 33 of them in 2 rows.",
        "\\boxed{33}\nAnswer: 033",
        r"\boxed{33}. To check the answer: 3 * 11",
        *(
            f"Answer: 33{end}"
            for end in ("<|im_end|>", "</s>", " <end_of_turn>\n<eos>", "<｜end▁of▁sentence｜>")
        ),
        *(f"Answer: 33{end}" for end in (".<|eot_id|><|end_of_text|>", "[EOS]", "[|endofturn|]", "<turn|>")),
        r"<think>\boxed{12}</think>\boxed{33}",
        r"\boxed{12}</think>Answer: 33",
        r"First I got \boxed{12}, and after checking, \boxed{33}.",
        r"\boxed{12}. Wait, that is wrong: maybe \boxed{33}",
        r"a = \boxed{12} and b = 21, so a + b = \boxed{33}",
    ],
    ids=lambda reply: ascii(reply[:50]),
)
def test_the_final_answer_is_found(reply, exact_only):
    assert ey.grade_math(reply, "33").correct


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "33",
        "We get 33 and go on",
        r"<think>\boxed{33}</think>I give up.",
        r"<think>So \boxed{33}. But",
        r"\boxed{33}</think>",
        r"\boxed{33",
        r"\boxed{33}. No, it is \boxed{1",
        "<answer>33",
        r"\boxed{33}. That was a mistake; it is \boxed{12}.",
        r"\boxed{12} or \boxed{33}",
        r"It could be $\boxed{12}$, but it might also be $\boxed{33}$.",
        r"\boxed{33} or maybe 12",
        r"Either 12 or \boxed{33}",
        r"\boxed{12, 33}",
        r"\boxed{12 \text{ or } 33}",
        "Answer: 33 or 12",
        "Answer: 33. Or maybe 12.",
        "Answer: 12\nAnswer: 33",
        "<answer>12</answer><answer>33</answer>",
        " ".join(rf"\boxed{{{i}}}" for i in range(34)),
        r"\boxed{330}",
        r"\boxed{-33}",
        r"\boxed{3.3}",
        r"\boxed{33.0000001}",
    ],
    ids=lambda reply: ascii(reply[:50]),
)
def test_reasoning_strays_cut_offs_and_hedges_do_not_count(reply, exact_only):
    assert not ey.grade_math(reply, "33").correct


@pytest.mark.parametrize(
    ("pred", "gold", "same"),
    [
        ("33", "033", True),
        ("33.00", 33, True),
        ("+0", "-0", True),
        (r"\dfrac{2}{4}", "0.5", True),
        (r"-\frac12", "-1/2", True),
        (r"1\frac{1}{2}", "1.5", True),
        ("0.333333", r"\frac{1}{3}", True),
        ("0.33", r"\frac{1}{3}", False),
        ("0.0000001", "0.0000002", False),
        ("1,234,567", "1234567", True),
        (r"10,\!080", "10{,}080", True),
        ("1 234 567", "1234567", True),
        ("1, 234", "1234", False),
        ("2e3", r"2 \times 10^{3}", True),
        (r"90^{\circ}", "90", True),
        ("90°", r"90 \text{ degrees}", True),
        (r"\$18.90", "18.9", True),
        (r"5 \text{ cm}^2", "5", True),
        ("5 meters", r"5\,\mathrm{m}", True),
        ("5 cm", "5 km", False),
        (r"50\%", "0.5", True),
        (r"50\%", "5", False),
        (r"\left( 3, \tfrac{\pi}{2} \right)", r"(3,\frac{\pi}{2})", True),
        ("(1, 2)", "(2, 1)", False),
        ("(1, 2]", "(1, 2)", False),
        ("(1,234)", "(1, 234.0)", True),
        (r"\{2, 1\}", "1, 2", True),
        ("1", "1, 2", False),
        (r"\text{(C)}", "C", True),
        (r"\text{east}", "East", True),
        ("seat", "east", False),
        (r"12^{\text{th}} \text{ grade}", "12", True),
        ("x<3", "x < 3", True),
        (r"8 \text{ N}", "8", True),
        (r"3 \times 10^{8} \text{ m s}^{-1}", "3e8 m/s", True),
        ("£4.50", "4.5", True),
        ("9 men", "9", True),
        (r"6 \text{ emu}", "6", True),
        ("5 m", "5", True),
        ("5m", r"5\text{ m}", True),
        ("5 square meters", r"5 \text{ m}^2", True),
        ("60 mph", "60 miles per hour", True),
        (r"20^\circ C", "20 degrees Celsius", True),
        ("4 more apples", "4", True),
        (r"5 \text{ cm}", r"5 \text{ cm}^3", False),
        ("5 m/s", "5 m/s^2", False),
        ("3:15 p.m.", r"3:15 \text{ a.m.}", False),
        ("6:40", "3:20", False),
        ("06:40", "6:40", True),
        ("21_3", "21_{5}", False),
        ("1, 1, 4", "1, 4, 4", False),
        ("4, 1, 1", "1, 1, 4", True),
        ("1, 1, 4", "1, 4", False),
        ("(3, 5, 8)", "3, 5, 8", True),
        ("(5, 3)", "3, 5", False),
        ("y = 4, x = 3", "(3, 4)", True),
        ("y = 3, x = 4", "(3, 4)", False),
        ("3y = 9", "9", False),
        ("x + 1 = 9", "9", False),
        ("r", "R", False),
        ("**12** apples", "12", True),
        ("x**3", "x^3", True),
        ("3pi/4", r"3\pi/4", True),
        ("(-inf, 2]", r"(-\infty, 2]", True),
        ("x <= 2", r"x \leq 2", True),
        ("9" * 5000, "9" * 5000, True),
        ("12345678901234567890", "12345678901234567891", False),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_exact_rules_decide_these(pred, gold, same, exact_only):
    assert ey.grade_math(f"Answer: {pred}", gold).correct is same


@pytest.mark.parametrize(
    ("pred", "gold", "same"),
    [
        (r"\sqrt{8}", r"2\sqrt2", True),
        (r"\sqrt{8} \text{ cm}", r"2√2", True),
        (r"\sqrt{7}", r"2\sqrt2", False),
        ("2^{10}", "1024", True),
        ("2^{100} + 1", "2^{100}", False),
        ("2^{-99}", "2^{-100}", False),
        ("(x+1)^2", "x^2+2x+1", True),
        ("2m", "2", False),
        ("3**2", "32", False),
        ("3 ** 2", "9", True),
        ("2*sqrt(3*(1+1))", r"\sqrt{24}", True),
        ("pi/6", r"\frac{\pi}{6}", True),
        ("log(8)", r"\log 8", True),
        ("exp(2) - 1", "e^2-1", True),
        ("sin(2x)/2", r"\frac{\sin 2x}{2}", True),
        ("2^(n+1)", r"2 \cdot 2^n", True),
        ("x^-2", r"\frac{1}{x^2}", True),
        (r"\frac{b}{B}", r"\frac{B}{b}", False),
        ("0", "V-v", False),
        (r"\frac{3}{2}", r"\frac{3}{2} m g", False),
        (r"\frac{3}{2}", r"\frac{3}{2} mg", False),
        (r"\frac{5h}{2}", r"\frac{5}{2} h", True),
        ("7", "3+4 s", False),
        (r"3 \text{ sevenths}", "3", False),
        ("f(2) = 9", "9", True),
        ("2(x+1) = 2x+2", "2+2x", True),
        (r"\sqrt{4}, 2, 3", "2, 3, 3", False),
        (r"\sqrt{9}, \sqrt{4}", "2, 3", True),
        ("[1, 4)", r"\{x \mid 1 \le x < 4\}", True),
        ("[1, 4]", r"\{x \mid 1 \le x < 4\}", False),
        ("60°", r"\frac{\pi}{3}", True),
        (r"\frac{\pi}{3}", r"30^\circ", False),
        (r"3\mathrm{i}", "3", False),
        ("5 million", "5", False),
        ("5 is not it", "5", False),
        ("5!", "5", False),
        ("x > 5", "5", False),
        (r"x \neq 5", "5", False),
        ("1/0", "0", False),
        (r"(\sqrt4, 1)", "(2, 1)", True),
        (r"1+\sqrt2, 1-\sqrt2", r"1 \pm \sqrt{2}", True),
        (r"(3,\infty) \cup (-\infty,0)", r"(-\infty,0)\cup(3,\infty)", True),
        (r"-2 \le x \le 7", r"x \in [-2,7]", True),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", True),
        (r"\begin{pmatrix} 2 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", False),
        ("y = 3 + 2x", "y=2x+3", True),
        ("2x - y + 3 = 0", "y=2x+3", True),
    ],
)
def test_algebra_decides_these(pred, gold, same):
    assert ey.grade_math(f"\\boxed{{{pred}}}", gold).correct is same


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{9^{9^{9^9}}}",
        r"\boxed{(10^{10})!}",
        r"\boxed{((9^{99999})^{99999})^{99999}}",
        r"\boxed{\sum_{k=1}^{10^{9}} k^k}",
        r"\boxed{" + "(" * 400 + "2" + ")" * 400 + "}",
        r"\boxed{" + "{" * 100_000 + "}" * 100_001,
        *(piece * 300_000 for piece in (r"\boxed{", "Answer: ", "<answer>", "Answer: 1 ", r"\boxed{2} ")),
        *("Answer: 2" + piece * 1_000_000 for piece in (" ", "<", "*", ". ", "<|", "$")),
        r"\boxed{__import__('os').mkdir('owned')}",
        r"\boxed{\text{__import__('os').mkdir('owned')}}",
    ],
    ids=lambda reply: reply[:30],
)
def test_hostile_answers_come_back_wrong_and_the_grader_goes_on(reply):
    assert not ey.grade_math(reply, r"\sqrt{2}").correct
    assert not Path("owned").exists()
    symbolic.equal.cache_clear()
    assert ey.grade_math(r"\boxed{\frac{2}{\sqrt2}}", r"\sqrt{2}").correct


PIECES = [
    r"\boxed{",
    "}",
    "{",
    "Answer:",
    "<answer>",
    "</answer>",
    r"\frac",
    " or ",
    *"01.,/()[]$*^ \n\\%=x\ud800",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["7", "(7, 8)", "7, 8"]))
def test_no_text_makes_it_raise(text, gold):
    assert not ey.grade_math(f"Answer: {text}", gold).correct


def grade_root(n):
    return ey.grade_math(f"\\boxed{{\\sqrt{{{n * n}}}}}", n + n % 2).correct


def test_it_works_from_threads_and_from_forks():
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(grade_root, range(2, 18))) == [True, False] * 8
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(7 * grade_root(100)))
    child.start()
    child.join()
    assert (child.exitcode, grade_root(102)) == (7, True)


def test_without_the_extra_it_raises_where_it_would_need_algebra():
    code = r"""
import sys; sys.modules["math_verify"] = None
import envyard as ey
print(ey.grade_math("Answer: 033", 33).correct)
ey.grade_math("Answer: \\sqrt{4}", 2)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, '"math" extra' in done.stderr) == ("True\n", True)


def test_pred_strict_box_messages_and_gold_in_a_box():
    assert ey.grade_math("Answer: a<b</s>", "a<b").pred == "a<b"
    assert ey.grade_math("Answer: 3", 3, strict_box=True).pred is None
    assert ey.grade_math([{"role": "assistant", "content": "Answer: 3"}], r"So $\boxed{3}$.").correct


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(("source", "agreeing"), [("aime24", 150), ("math500", 499), ("HardVerify", 200)])
def test_it_agrees_with_the_public_labels_at_least_as_often_as_math_verify(source, agreeing):
    cases = [json.loads(line) for line in (DATA / "grader_cases.jsonl").read_text().splitlines()]
    pairs = [
        (c["correct"], ey.grade_math(c["completion"], c["gold"]).correct)
        for c in cases
        if source in c["source"]
    ]
    assert sum(label == verdict for label, verdict in pairs) >= agreeing
    assert (False, True) not in pairs
