"""The report of `forkwright eval`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_SET_ASIDE = (0, 10, 20, 30, 50, 70)
"""Percentages of the rows."""


class Outcome(NamedTuple):
    line: int
    text: str
    expected: Any
    found: Any
    confidence: float
    error: str | None

    @property
    def is_right(self) -> bool:
        return not self.error and _normal(self.found) == _normal(self.expected)


def report(outcomes: Sequence[Outcome], by_label: bool) -> str:
    wrong = sorted((each for each in outcomes if not each.is_right), key=lambda each: -each.confidence)
    sections = [
        ["Wrong rows, the most confident first", *(line for each in wrong for line in _describe(each))],
        _field_scores(outcomes, by_label),
        _accuracies(outcomes),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections[not wrong :])


def _normal(value: Any) -> Any:
    """Equal for values that differ only in case, spaces, the order of lists or the form of an empty field."""
    if isinstance(value, dict):
        members = {name: _normal(each) for name, each in sorted(value.items())}
        return {name: each for name, each in members.items() if each is not None} or None
    if isinstance(value, list):
        return sorted(map(_normal, value), key=json.dumps) or None
    if isinstance(value, str):
        return " ".join(value.casefold().split()) or None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The items of a list share its name."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, name)
    elif _normal(value) is not None:
        yield name or "value", value


def _filled(value: Any, by_label: bool) -> Counter[tuple[str, str]]:
    return Counter((str(leaf) if by_label else name, repr(_normal(leaf))) for name, leaf in _leaves(value))


def _field_scores(outcomes: Sequence[Outcome], by_label: bool) -> list[str]:
    right, found, expected = Counter[str](), Counter[str](), Counter[str]()
    for each in outcomes:
        given, wanted = _filled(each.found, by_label), _filled(each.expected, by_label)
        for total, pairs in ((right, given & wanted), (found, given), (expected, wanted)):
            total.update(name for name, _ in pairs.elements())
    rows = [_score(name, right[name], found[name], expected[name]) for name in expected | found]
    overall = _score("(all)", right.total(), found.total(), expected.total())
    return _table(
        [("Label" if by_label else "Field", "Precision", "Recall", "F1", "Expected"), *rows, overall]
    )


def _score(name: str, right: int, found: int, expected: int) -> tuple[str, ...]:
    shares = (_share(right, found), _share(right, expected), _share(2 * right, found + expected))
    return (_shown(name).strip('"'), *shares, str(expected))


def _accuracies(outcomes: Sequence[Outcome]) -> list[str]:
    """Each line is what a threshold on confidence gives, so rows of equal confidence stay together."""
    confidences = sorted(each.confidence for each in outcomes)
    rows = [("Confidence from", "Set aside", "Rows kept", "Accuracy")]
    for least in dict.fromkeys(confidences[len(outcomes) * percent // 100] for percent in _SET_ASIDE):
        kept = [each.is_right for each in outcomes if each.confidence >= least]
        set_aside = _share(len(outcomes) - len(kept), len(outcomes))
        rows.append((f"{least:.4g}", set_aside, str(len(kept)), _share(sum(kept), len(kept))))
    return _table(rows)


def _describe(outcome: Outcome) -> Iterator[str]:
    yield f"line {outcome.line}, confidence {outcome.confidence:.2f}: {_shown(outcome.text)}"
    if outcome.error:
        yield f"    failed: {_shown(outcome.error, 200)}"
        return
    for name, found, expected in _differences(outcome.found, outcome.expected, ""):
        yield f"    {_shown(name or 'value')[1:-1]}: {_shown(found)}, expected {_shown(expected)}"


def _differences(found: Any, expected: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in expected | found:
            yield from _differences(found.get(key), expected.get(key), f"{name}.{key}" if name else key)
    elif _normal(found) != _normal(expected):
        yield name, found, expected


def _shown(value: Any, length: int = 100) -> str:
    """As JSON on one line, so that a text cannot send the terminal a control sequence."""
    text = "".join(
        each if each.isprintable() else ascii(each)[1:-1] for each in json.dumps(value, ensure_ascii=False)
    )
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
