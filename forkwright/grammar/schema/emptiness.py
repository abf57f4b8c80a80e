"""Finds strings and property names that no text can satisfy, which a mask would offer as dead ends.

Each search walks the patterns' automata for a few steps. If they run out, it assumes that there is a match.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import reduce
from itertools import product

from forkwright.grammar.patterns import ANY_CHARACTER, Pattern
from forkwright.grammar.schema.forms import String
from forkwright.grammar.schema.lark.characters import ALL, Characters, intersection
from forkwright.grammar.schema.lark.pattern_tree import Atom, Group, Repeat, Term, pattern_tree
from forkwright.grammar.work import WorkBudget, WorkBudgetExceeded

_MAX_STEPS = 2000
_USUAL_STEPS = 100
"""What a search costs the analysis, so that a schema can ask for only so many."""

_State = tuple[Term, ...]
"""The terms that have yet to match."""


def has_no_value(form: String, work: WorkBudget) -> bool:
    """Whether the string's patterns, formats and lengths certainly contradict each other."""
    is_single = len(form.all_patterns) == 1
    if not form.patterns or (is_single and form.least <= len(form.patterns[0].example) <= form.most):
        return False
    work.spend(_USUAL_STEPS)
    length = Repeat(Atom(ANY_CHARACTER), form.least, form.most)
    with suppress(WorkBudgetExceeded):
        return not _have_common_match([length, *map(pattern_tree, form.all_patterns)], WorkBudget(_MAX_STEPS))
    return False


def matches_only(pattern: Pattern, names: Collection[str], work: WorkBudget) -> bool:
    """Whether every match of the pattern is certainly one of `names`."""
    if pattern.example not in names:
        return False
    work.spend(_USUAL_STEPS)
    with suppress(WorkBudgetExceeded):
        return all(text in names for text in _matches(pattern_tree(pattern), WorkBudget(_MAX_STEPS)))
    return False


def _have_common_match(terms: list[Term], work: WorkBudget) -> bool:
    pending: list[tuple[_State, ...]] = [tuple((term,) for term in terms)]
    seen = set(pending)
    while pending:
        moves, may_end = zip(*(_moves(state, work) for state in pending.pop()), strict=True)
        if all(may_end):
            return True
        for move in product(*moves):
            work.spend(len(move))
            characters, states = zip(*move, strict=True)
            if states not in seen and reduce(intersection, characters, ALL):
                seen.add(states)
                pending.append(states)
    return False


def _matches(term: Term, work: WorkBudget) -> Iterator[str]:
    pending: list[tuple[str, _State]] = [("", (term,))]
    while pending:
        text, state = pending.pop()
        moves, may_end = _moves(state, work)
        if may_end:
            yield text
        for characters, rest in moves:
            work.spend(sum(stop - start for start, stop in characters))
            pending += ((text + chr(code), rest) for one in characters for code in range(*one))


def _moves(state: _State, work: WorkBudget) -> tuple[list[tuple[Characters, _State]], bool]:
    """The characters that may come next, each with the state after it, and whether the text may end here."""
    moves, pending, seen = [], [state], set()
    while pending:
        work.spend()
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        match state:
            case (Atom() as atom, *rest):
                characters = atom.characters(work)
                work.spend(len(atom.text) // 8 + len(characters))
                moves.append((characters, tuple(rest)))
            case (Group(options), *rest):
                pending += ((*option, *rest) for option in options)
            case (Repeat(body, least, most), *rest):
                pending += [(body, Repeat(body, max(least - 1, 0), most - 1), *rest)] if most else []
                pending += [] if least else [tuple(rest)]
    return moves, () in seen
