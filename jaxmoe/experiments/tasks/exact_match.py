"""The built-in reward: whether a completion's final answer is the data's."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

# The columns that published data sets keep their answers in, in order of preference.
ANSWER_KEYS = ("answer", "final_answer", "ground_truth", "solution", "target")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS}(?:\.\d+|/\d+)?|\.\d+)")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def exact_match(completions: Sequence[Any], answers: Sequence[Any]) -> list[float | None]:
    r"""Give 1 to each completion whose final answer is right, 0 if not, and None without an answer.

    A text's final answer is what `<answer>` tags, `\boxed{}` or GSM8K's `####` mark, or else all of
    it. If the right answer is a number, it is compared with the last number there. An entry of
    `answers` may be a list of several that are right.

    Examples:
        >>> from jaxmoe.experiments.tasks.exact_match import exact_match
        >>> exact_match(["So she earns $1,200.00.", "120"], ["6 * 200 = 1200\n#### 1,200"] * 2)
        [1.0, 0.0]
    """
    rewards: list[float | None] = []
    for completion, answer in zip(completions, answers, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        listed = answer if isinstance(answer, list) else [answer]
        accepted = [each for each in (_final(str(x)) for x in listed if x is not None) if each]
        rewards.append(float(any(_agree(_final(text), x) for x in accepted)) if accepted else None)
    return rewards


def _final(text: str) -> str:
    text = text.rpartition("</think>")[2].partition("<think>")[0]  # reasoning is not an answer
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    if "\\boxed{" in text:
        text = _until_closed(text.rpartition("\\boxed{")[2])
    elif "####" in text.strip().rpartition("\n")[2]:  # on an earlier line it is a Markdown heading
        text = text.rpartition("####")[2]
    return " ".join(_FRACTION.sub(r"\1/\2", text).casefold().split()).rstrip(".").strip("$*% ")


def _until_closed(text: str) -> str:
    depth = 1
    for at, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if not depth:
            return text[:at]
    return text


def _agree(given: str, right: str) -> bool:
    if _NUMBER.fullmatch(right) and (numbers := _NUMBER.findall(given)):
        return _value(numbers[-1]) == _value(right)
    return given == right


def _value(number: str) -> Fraction | str:
    try:
        return Fraction(number.replace(",", "").replace("$", ""))
    except (ValueError, ZeroDivisionError):  # too many digits, or n/0
        return number
