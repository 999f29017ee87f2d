"""Reward functions: importing them, what they are given, and what they may return."""

import numpy as np
import pytest

from jaxmoe import UsageError
from jaxmoe.data.prompts import Prompt
from jaxmoe.experiments.tasks.exact_match import exact_match
from jaxmoe.experiments.tasks.rewards import Rewards, TrainerState
from jaxmoe.experiments.tasks.task import StopRun

WORKED = "He has 2 * 600 = <<2*600=1200>>1,200 eggs.\n#### 1,200"
NOT_TWO = [r"\sqrt{2}", r"2\pi", r"\frac{\pi}{2}", "10^{2}", "1, 2", "2x", r"2\text{ million}", ""]
SAME = [
    *(("1{,}200", "1200"), (r"\$1,\!200.00", "1200"), (r"1\,200", "1200"), ("x = 2", "2")),
    *((r"12 \text{ cm}^2", "12"), (r"90^{\circ}", "90"), (r"50\%", "50"), (r"\mathbf{7}", "7")),
    *((r"\frac{-1}{2}", "-1/2"), (r"-\dfrac12", "-0.5"), (r"1\frac{1}{2}", "1.5")),
    *((r"\text{B}", "B"), (r"\textbf{(B)}", "B"), ("x + 1", "x+1"), ("\N{MINUS SIGN}5", "-5")),
    *((r"\dfrac{\pi}{2}", r"\frac{\pi}{2}"), (r"\left( x^{2}, \sqrt3 \right)", r"(x^2,\sqrt{3})")),
]
CHAT = [{"role": "user", "content": "Q"}]
PROMPTS = [Prompt(CHAT, [1], {"level": 3}), Prompt("1 +", [2], {})]


def rewards_of(folder, source, *names, weights=None):
    (folder / "mine.py").write_text(source)
    specs = [f"{folder / 'mine.py'}:{name}" for name in names or "f"]
    return Rewards(specs, weights, ["level"], None, lambda _: None)


def score(rewards):
    return rewards(PROMPTS, ["yes", " 1"], [[5, 6], [7]], TrainerState(4, 10, 0.5))


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("2 hens lay 600 each, so $1200.", WORKED, 1),
        ("#### Step 1\nIt is 1,200.0", WORKED, 1),
        ("1200 or 1201", WORKED, 0),
        ("\\boxed{1200}, from 2 hens", WORKED, 1),
        ("<think>1200</think><answer>12</answer>", WORKED, 0),
        ("<think>It may be 1200", WORKED, 0),
        ("It is -3.", 3, 0),
        ("-3", "#### -3", 1),
        ("0", 0, 1),
        ("0.5", "So it is $\\boxed{\\frac{1}{2}}$.", 1),
        ("\\boxed{x^{2}}", "x^{2}", 1),
        (" paris.\n", ["Lutetia", "Paris"], 1),
        ("Not Paris", "Paris", 0),
        ("1/0", "1", 0),
        ("", None, None),
        *((rf"\boxed{{{wrong}}}", 2, 0) for wrong in NOT_TWO),
        *((rf"So $\boxed{{{given}}}$, in 3 steps.", right, 1) for given, right in SAME),
        *((rf"\boxed{{{right}}}", given, 1) for given, right in SAME),
        ("\\boxed{\N{MINUS SIGN}5}", 5, 0),
        ("It is \N{MINUS SIGN}5.", 5, 0),
        (r"\boxed{1, 200}", "1,200", 0),
        (r"\boxed{1 2}", 12, 0),
        (r"\boxed{1\frac{1}{2}}", "11/2", 0),
        (r"\boxed{12\text{ m}}", r"12\text{ cm}", 0),
        (r"\boxed{4}", "4 July", 0),
        (r"\boxed{12 apples}", 12, 1),
        (r"<answer>\sqrt{2}</answer>", 2, 0),
        (r"#### 2\pi", 2, 0),
        ("<answer>She has 3 - 1 = 2 left.</answer>", 2, 1),
    ],
)
def test_exact_match_compares_final_answers(completion, answer, reward):
    chat = [{"role": "assistant", "content": completion}]
    assert exact_match([completion, chat], [answer] * 2) == [reward] * 2


def test_functions_get_trls_keywords_and_are_weighted(tmp_path):
    (tmp_path / "beside_the_reward.py").write_text("TWO = 2")
    source = """
from beside_the_reward import TWO

def f(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **more):
    log_extra("seen", [prompts, completions, completion_ids, level, more])
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return [TWO, None]

async def g(prompts):
    prompts[0].clear()
    return (x for x in [True, None])
"""
    scored = score(rewards_of(tmp_path, source, "g", "f", "f", weights=[10, 1, 0.5]))
    completions = [[{"role": "assistant", "content": "yes"}], " 1"]
    assert scored.columns["seen"][:5] == [[CHAT, "1 +"], completions, [[5, 6], [7]], [3, None], {}]
    assert CHAT and scored.metrics == {"progress": [0.4, 0.4]}
    assert list(scored.by_name) == ["g", "f", "f-3"]
    np.testing.assert_equal(scored.total, [13, np.nan])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1 / 0]", r"raised ZeroDivisionError: division by zero, at .*mine\.py, line 2"),
        ("raise ImportError('Install it.')", "raised ImportError: Install it, at "),
        ("raise SystemExit(1)", "raised SystemExit"),
        ("return [1, float('nan')]", "returned nan for ' 1'"),
        ("return [1e39, 1]", r"returned 1e\+39"),
        ("return ['1', 1]", "returned '1'"),
        ("return [1]", "returned 1 values for 2 completions"),
        ("return 1.0", r"returned 1\.0 for 2 completions"),
    ],
)
def test_a_faulty_function_stops_the_run_with_its_name(tmp_path, body, message):
    with pytest.raises(StopRun, match=f"The reward function f {message}.* Step 4 is saved"):
        score(rewards_of(tmp_path, f"def f(**_):\n    {body}"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(): pass", r"no function f, only \['g'\]"),
        ("def f(:", "Importing the reward function f .* raised SyntaxError"),
        ("def f(completions, solution, **_): pass", "needs the argument 'solution', .* level"),
    ],
)
def test_a_function_that_cannot_work_is_refused_as_it_is_imported(tmp_path, source, message):
    with pytest.raises(UsageError, match=message):
        rewards_of(tmp_path, source)
