from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scoring_kit
from pytest import approx

from reward_models import math_grader, rules


def test_rules():
    assert rules.length([[1] * 5, [1] * 10]) == [5, 10]
    assert rules.length([[1] * 5, [1] * 10], target=10) == [-0.5, 0]
    assert rules.repetition(["a b c d", "a b A b a b", ""], n=2) == approx([0, -0.6, 0])
    assert rules.regex(["yes!", " yes ", "no"], "yes") == [1, 1, 0]
    assert rules.regex(["yes!", " yes "], "yes", full_match=True) == [0, 1]


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        ("So 3 of them cost $1,200.00.", "3 * 400\n#### 1200", 1),
        ("The answer is 5, not 6", 5, 1),
        ("It is 10", "#### -10", 0),
        ("It falls to -10", "#### -10", 1),
        ("pages 5-10", "10", 1),
        ("\\boxed{0.5}", "1/2", 1),
        ("1, 2, 3", "123", 0),
        ("Answer: Paris.", "paris", 1),
        ("", "4", 0),
        ("The answer is 10 000", "10000", 1),
        ("The answer is 10 000", "10", 0),
        ("The answer is 2 1/2 cups", "2", 0),
        ("The answer is 2 1/2 cups", "2.5", 1),
        ("The answer is \u221a2 units", "2", 0),
        ("The answer is \u221a2 units", r"\sqrt{2}", 1),
        ("<think>hmm</think>\n\nParis", "Paris", 1),
        ("<think>The answer is 7.</think><answer>5</answer>", "5", 1),
        ("<answer>B</answer>", "B", 1),
        (r"\boxed{\frac{5}{9}}", "5", 0),
        (r"\boxed{2\sqrt{3}}", "2", 0),
        (r"The answer is 2\sqrt{3} metres", "2", 0),
        (r"The answer is 2\sqrt{3} metres", r"\sqrt{12}", 1),
        (r"Hence $\boxed{\frac{\sqrt{2}}{2}}$.", r"$\dfrac{1}{\sqrt{2}}$", 1),
        (r"The roots sum to \(\frac{3}{4}\).", 0.75, 1),
        ("The answer is:\n\\[\nx^2 + 2x + 1\n\\]", "(x+1)^2", 1),
        (r"\boxed{x = 4}", r"Halve 8 to get $\boxed{4}$.", 1),
        (r"\boxed{3}, no, \boxed{4}. The answer is checked in step 2.", "4", 1),
        (r"\boxed{(3, 4)}", "(4, 3)", 0),
        (r"\boxed{\$1,200}", "$1,200.00", 1),
        (r"\boxed{18 \text{ eggs}}", "18", 1),
        (r"Use \boxed{}. It is 7", "7", 1),
        ("#### 1. Add them\nThat gives 9", "1", 0),
        ("#### 9\nQuestion: what is 2 and 2?", "9", 1),
        ("#### 9 dollars", "9", 1),
        ("**Answer:** 6 * 2 = 12 apples, in 3 bags", "12", 1),
        ("12 + 34 = 46", 46, 1),
        ("The answer is y = 2x + 1", "2", 0),
        ("The answer is 12!", "12", 1),
        ("From $5 it rose to $10", "10", 1),
        ("It is 25% of them", "25", 1),
        ("It is 0.00001", 1e-5, 1),
        ("It is \u22123", -3, 1),
        ("The answer is **(B)**.", "b", 1),
        (r"\boxed{\text{Yes}}", "yes", 1),
        ("The answer is C", "B", 0),
        (r"\boxed{silent}", "listen", 0),
        ("new  york.", "New York", 1),
        ("The answer is Apollo 13", "Apollo 11", 0),
    ],
)
def test_final_answer(output, answer, expected):
    assert rules.final_answer([output], [answer]) == [expected]


@pytest.mark.parametrize("answer", [None, np.nan, " ", []])
def test_a_rule_does_not_apply_to_a_record_with_no_answer(answer):
    assert rules.final_answer(["4", "4"], [answer, "4"]) == [None, 1]
    assert rules.reasoning_gym(["4"], [None]) == [None]


def test_an_answer_that_no_output_could_equal_is_refused():
    answer = {"truth": "4"}
    with pytest.raises(ValueError, match=r"mapping of 'truth'.*dotted name.*`columns`"):
        rules.final_answer(["4"], [answer])


def test_an_answer_too_large_to_compute_is_wrong_also_off_the_main_thread(monkeypatch, caplog):
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(math_grader, "_CPU_SECONDS", 0.3)
            assert pool.submit(rules.final_answer, [r"\boxed{9^{9^{9^{9}}}}"], ["4"]).result() == [0]
        assert "counts as wrong" in caplog.text
        assert pool.submit(rules.final_answer, [r"\boxed{2^{2}}"], ["4"]).result() == [1]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2.5e7", [r"\boxed{2.5 \times 10^{7}}", "25,000,000", "It is 2.5E+07 m", "2.5 x 10^7"], ["2.5", "7", "3.5e7"]),
        (25000000, [r"\boxed{2.5e7}", "So 2.5\u00d710\u2077."], ["The answer is 2.5e6"]),
        ("2.5", ["2.50"], ["The answer is 2.5e7 metres"]),
        ("3", ["3"], ["It comes to 6e3", "6 x 10^3"]),
        ("4e-9", ["0.000000004", r"$4 \cdot 10^{-9}$"], ["5e-9", "0"]),
        (["Mumbai", "Bombay"], [r"\boxed{Bombay}", "Answer: mumbai"], [r"\boxed{Delhi}"]),
        ("['Oslo']", ["Oslo"], ["Bergen"]),
        (["2,9"], [r"\boxed{2,9}"], [r"\boxed{2}"]),
        ("[2, 9]", [r"\boxed{[2,9]}"], [r"\boxed{2}"]),
        ("12 (pencils)", [r"\boxed{12}", "She has 12 pencils."], ["13"]),
        (r"5 \text{ cm}", [r"\boxed{5}", r"\boxed{5\,\mathrm{cm}}", "5 cm"], [r"\boxed{5 \text{ km}}", "6 cm"]),
        ("9.8 m/s^2", [r"\boxed{9.8}"], ["2"]),
        (r"30^\circ", ["30", r"\boxed{30^{\circ}}"], ["60"]),
        ("3 million", ["3 million"], ["3"]),
        ("2x", [r"\boxed{2x}"], ["2"]),
        (r"10{,}000", ["10000"], ["0", "10"]),
        (
            "C",
            ["The answer is (C) 48", r"\boxed{\textbf{(C)}\ 48}", "The answer is C. It is even.", "Answer: **C**) 48"],
            ["The answer is (D) 50", "The answer is (C) or (D)", "Answer: C, D", "Answer: Clearly not"],
        ),
        ("A", ["Answer: option A"], ["The answer is A cat is not a dog", "The answer is a number"]),
        ("(C) 48", ["C", r"\boxed{48}"], ["D", "50"]),
        (r"\textbf{(D)}\ 12", ["D", r"\boxed{12}"], ["13"]),
        (
            "A",
            ["The correct option is A.", "So option A is correct.", "Answer: [A]", 'The answer is "A".', "Hm.\n\nA"],
            ["A. 1\nB. 2\nC. 3", "Option A is incorrect. Option B is correct.", "The answer is A. No, it is B."],
        ),
        ("500 nm", ["500", r"\boxed{500\text{ nm}}"], ["500 mm"]),
        ("5 meters", ["It is 5 m long", "The answer is 5 metres."], ["The answer is 5 km."]),
        ("12 kJ/mol", ["12", r"\boxed{12\,\mathrm{kJ}\,\mathrm{mol}^{-1}}"], [r"\boxed{12 \text{ kJ}}"]),
        ("12 cm^2", ["It is 12 square centimeters.", r"\boxed{12 \text{ square cm}}"], [r"\boxed{12\text{ cm}^3}"]),
        ("60 mph", ["She drives 60 miles per hour.", "It is 60 miles an hour."], [r"\boxed{60 \text{ km/h}}"]),
        ("5 lbs", [r"\boxed{5 lb}", "5 pounds"], [r"\boxed{5 kg}"]),
        ("25 \u00b0C", [r"\boxed{25^\circ C}", "25 degrees"], [r"\boxed{25^\circ F}"]),
        ("5000000", ["It is 5 million.", r"\boxed{5 \text{ million}}"], ["It is 5 thousand."]),
        ("5", ["It is 5, not 6", "The answer is 5 or 5."], ["The answer is 5 or 6.", "The answer is not 5."]),
        ("1.6e-19", [r"\boxed{1.6 \times 10^{-19} \text{ C}}"], ["The answer is $1.7e-19$."]),
        ("1e-8", [r"\boxed{10^{-8}}", r"\boxed{\frac{1}{10^8}}"], [r"\boxed{10^{-9}}"]),
        ("p - q", [r"\boxed{p-q}"], [r"\boxed{q-p}"]),
        # These only look like a unit, an exponent or a choice.
        ("2(x+1)", [r"\boxed{2x+2}"], [r"\boxed{2}", r"\boxed{2(x-1)}"]),
        ("2", [r"\boxed{2}"], [r"\boxed{2(n+1)}", r"\boxed{2 \text{ remainder }1}", r"\boxed{2\mathrm{i}}"]),
        ("3mg", [r"\boxed{3mg}"], [r"\boxed{3}"]),
        ("2 N", [r"\boxed{2N}", r"\boxed{2}"], [r"\boxed{3N}"]),
        ("5 units left", [r"\boxed{5 units left}"], [r"\boxed{5 units right}"]),
        ("(e-1)^2", [r"\boxed{e^2-2e+1}"], [r"\boxed{e^2-20}"]),
        ("2e - 1", [r"\boxed{2e-1}"], [r"\boxed{0.2}"]),
        ("N - 1", [r"\boxed{N-1}"], [r"\boxed{N}", r"\boxed{N - 2}"]),
        ("I, II", [r"\boxed{I, II}"], [r"\boxed{I, III}"]),
        ("(a) 5, (b) 7", [r"\boxed{(a) 5, (b) 7}"], [r"\boxed{(a) 6, (b) 9}"]),
        ("E. coli", [r"\boxed{E. coli}"], [r"\boxed{E. faecalis}"]),
        ("18", ["<answer>18</answer><think>Check.</think>", "<think>7</think>So 18.</think>"], ["18</think>7"]),
    ],
)
def test_references_as_public_sets_write_them(answer, right, wrong):
    outputs = [*right, *wrong]
    assert rules.final_answer(outputs, [answer] * len(outputs)) == [1] * len(right) + [0] * len(wrong)


def test_an_output_that_never_answers_earns_nothing():
    thoughts = [r"<think>\boxed{31}, but", "<think>so 31", "<think>31.</think>", "<think><answer>31</answer>"]
    assert rules.final_answer([*thoughts, "<think>12</think> 31"], ["31"] * 5) == [0, 0, 0, 0, 1]
    assert rules.final_answer(["so 31", "so</think>31"], ["31"] * 2, in_reasoning=[True] * 2) == [0, 1]


def test_a_run_tells_the_rule_what_was_cut_and_what_the_template_opened():
    whole = scoring_kit.sample("31", answer="31")
    opened = replace(whole, prompt=replace(whole.prompt, opens_reasoning=True))
    assert scoring_kit.totals([whole, replace(whole, finished=False), opened], rules.final_answer) == [1, 0, 0]
