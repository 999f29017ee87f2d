"""The built-in reward: whether a completion's final answer is the data's."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

# The columns that published data sets keep their answers in, in order of preference.
ANSWER_KEYS = ("answer", "final_answer", "ground_truth", "solution", "target")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS}(?:\.\d+|/\d+)?|\.\d+)")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_PROSE = re.compile(r"(?<![\\a-z])[a-z]{2}|=")  # a word that is no LaTeX command, or working
_FONT = r"\\(?:text(?:bf|it|rm)?|math(?:bf|it|rm)|mbox) ?"
# Words after a number that change its value, and so are not its unit.
_NO_UNIT = r"\b(?:hundred|thousand|[bm]illion|trillion|dozen|squared|cubed|or|and|pi|i|e)s?\b"
_QUANTITY = re.compile(
    rf"(?:[a-z] ?= ?)?[$€£+]? ?(?P<number>{_NUMBER.pattern})(?!.*{_NO_UNIT})"
    rf"(?P<unit> ?°?(?:{_FONT}\{{[^{{}}\d\\]*\}}(?:\^\d)?[ /]?)*|(?P<words>(?: [a-z]{{2,}})+))"
)
# Spellings that mean the same, as patterns and their replacements, in order.
_SPELLINGS: list[tuple[str, Any]] = [
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"\{,\}|,\\!", ","),
    (r"(?<=\d)\\,(?=\d{3})|\\(?:left|right|displaystyle)(?![a-z])|\\[!()\[\]]|\\(?=[$%])", ""),
    (r"(?:\\[,;: ]|\\q?quad|[~\s])+", " "),
    (r"\^\{?\\circ\}?", "°"),
    (r"([\^_])\{(\w)\}", r"\1\2"),
    (r"\\sqrt ?(\w)", r"\\sqrt{\1}"),
    (r"\\[dt]?frac ?", r"\\frac"),
    (r"\\frac(\d)(\d)", r"\\frac{\1}{\2}"),
    (
        r"(?<![\d.])(\d{1,9}) ?\\frac\{(\d{1,9})\}\{(\d{1,9})\}",  # a mixed number
        lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}",
    ),
    (
        r"(?<!\d)\\frac\{(-?)(\d+)\}\{(-?)(\d+)\}(?!\d)",
        lambda m: f"{'-' * (m[1] != m[3])}{m[2]}/{m[4]}",
    ),
]


class _Answer(NamedTuple):
    """A final answer, in one spelling. Prose may hold other numbers before it."""

    text: str
    is_prose: bool


def exact_match(completions: Sequence[Any], answers: Sequence[Any]) -> list[float | None]:
    r"""Give 1 to each completion whose final answer is right, 0 if not, and None without an answer.

    A text's final answer is what `<answer>` tags, `\boxed{}` or GSM8K's `####` mark, or else all of
    it. A box must match as a whole. In prose, a right answer that is a number is compared with the
    last number. An entry of `answers` may be a list of several that are right.

    Examples:
        >>> from jaxmoe.experiments.tasks.exact_match import exact_match
        >>> exact_match(["So she earns $1,200.00.", "120"], ["6 * 200 = 1200\n#### 1,200"] * 2)
        [1.0, 0.0]
    """
    rewards: list[float | None] = []
    for completion, answer in zip(completions, answers, strict=True):
        given = _final(completion if isinstance(completion, str) else completion[-1]["content"])
        listed = answer if isinstance(answer, list) else [answer]
        accepted = [text for x in listed if x is not None and (text := _final(str(x)).text)]
        rewards.append(float(any(_agree(given, x) for x in accepted)) if accepted else None)
    return rewards


def _final(text: str) -> _Answer:
    text = text.rpartition("</think>")[2].partition("<think>")[0]  # reasoning is not an answer
    if marked := "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    if boxes := _BOX.split(text)[1:]:
        return _Answer(_respelled(_until_closed(boxes[-1])), is_prose=False)
    if "####" in text.strip().rpartition("\n")[2]:  # on an earlier line it is a Markdown heading
        text, marked = text.rpartition("####")[2], True
    text = _respelled(text)
    return _Answer(
        text, is_prose=not marked or bool(_PROSE.search(re.sub(r"\{[^{}]*\}", "", text)))
    )


def _until_closed(text: str) -> str:
    depth = 1
    for at, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if not depth:
            return text[:at]
    return text


def _respelled(text: str) -> str:
    text = text.casefold()
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.rstrip(".$*% ").lstrip("$*% ")


def _agree(given: _Answer, right: str) -> bool:
    wanted = _quantity(right)
    if not wanted or wanted["words"]:  # in "4 July", the word is part of the answer
        return _compact(given.text) == _compact(right)
    if given.is_prose:
        return any(_value(x) == _value(wanted["number"]) for x in _NUMBER.findall(given.text)[-1:])
    if not (found := _quantity(given.text)):
        return False
    units = {_compact(each["unit"]) for each in (found, wanted)} - {""}
    return len(units) < 2 and _value(found["number"]) == _value(wanted["number"])


def _quantity(text: str) -> re.Match[str] | None:
    """Match a text that is one number, with any "x =" before it and any unit after it."""
    return _QUANTITY.fullmatch(text) or _QUANTITY.fullmatch(_without_fonts(text))


def _without_fonts(text: str) -> str:
    return " ".join(re.sub(rf"{_FONT}\{{([^{{}}]*)\}}", r"\1", text).split())


def _compact(text: str) -> str:
    """Drop fonts, spaces that do not part two digits, and the brackets of a choice such as (b)."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", _without_fonts(text))
    return re.sub(r"^\(([a-z])\)$", r"\1", text)


def _value(number: str) -> Fraction | str:
    try:
        return Fraction(number.replace(",", "").replace("$", ""))
    except (ValueError, ZeroDivisionError):  # too many digits, or n/0
        return number
