"""Terminals for JSON strings and property names, in which a character may be spelled as an escape."""

from collections.abc import Sequence

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.schema.forms import ESCAPABLE, UNREACHABLE_COUNT, String
from forkwright.grammar.schema.lark.characters import (
    ALL,
    USUALLY_ESCAPED,
    Characters,
    characters_of,
    spellings,
)
from forkwright.grammar.schema.lark.definitions import Definitions, quoted, repeated
from forkwright.grammar.schema.lark.pattern_tree import Atom, Group, Repeat, Term, pattern_tree
from forkwright.grammar.work import WorkBudget

_QUOTE = quoted('"')
_STEPS_PER_RANGE = 4


class Strings:
    """Defines string terminals.

    Where the text is free, any character may be a `\\u` escape. Elsewhere printable ASCII has fewer
    spellings, so that it can be fast-forwarded, and so that a backslash is offered only where it is useful.
    """

    def __init__(self, definitions: Definitions, work: WorkBudget) -> None:
        self.may_hang = False
        """Whether a terminal holds a user's pattern or an intersection, whose compilation is not bounded."""
        self._definitions = definitions
        self._work = work
        self._atoms: dict[tuple[Atom, bool], str] = {}
        self._literal_characters: dict[str, str] = {}

    def value(self, form: String) -> str:
        parts = list(map(self._enclosed, self._bodies(form)))
        return parts[0] if len(parts) == 1 else self._definitions.terminal(" & ".join(parts))

    def literal(self, text: str) -> str:
        """An expression for the string `text`."""
        if not ESCAPABLE.search(text):
            return quoted(f'"{text}"')
        parts = (
            self._literal_character(part) if index % 2 else quoted(part)
            for index, part in enumerate(ESCAPABLE.split(text))
            if part
        )
        return " ".join([_QUOTE, *parts, _QUOTE])

    def undeclared_name(
        self, pattern: Pattern | None, names: Sequence[str], others: Sequence[Pattern]
    ) -> str:
        """A name that matches `pattern`, if there is one, is not in `names` and matches none of `others`.

        Both sides of the difference have the same spellings, or an escape could disguise an excluded name.
        """
        self.may_hang |= bool(pattern or others)
        excluded = [self.literal(name) for name in names]
        excluded += [self._matching(other) for other in others]
        if pattern:
            name = self._matching(pattern)
        else:
            name = self._enclosed(self._of_length(USUALLY_ESCAPED if excluded else ALL, 0, UNREACHABLE_COUNT))
        return self._definitions.terminal(f"{name} & ~({' | '.join(excluded)})") if excluded else name

    def _bodies(self, form: String) -> list[str]:
        """The expressions that the string's characters must all match."""
        bodies = [self._term(pattern_tree(pattern), is_name=False) for pattern in form.all_patterns]
        if form.least or form.most < UNREACHABLE_COUNT or not bodies:
            bodies.append(self._of_length(ALL, form.least, form.most))
        self.may_hang |= bool(form.patterns) or len(bodies) > 1
        return bodies

    def _enclosed(self, body: str) -> str:
        """The terminal for a string whose characters match `body`."""
        return self._definitions.terminal(f"{_QUOTE} {body} {_QUOTE}")

    def _spellings(self, characters: Characters, escaped: Characters) -> str:
        return spellings(characters, escaped)

    def _of_length(self, escaped: Characters, least: int, most: float) -> str:
        character = self._definitions.terminal(self._spellings(ALL, escaped))
        return repeated(character, least, most)

    def _literal_character(self, character: str) -> str:
        if character not in self._literal_characters:
            self._work.spend()
            regex = self._spellings(characters_of(character), USUALLY_ESCAPED)
            self._literal_characters[character] = self._definitions.terminal(regex)
        return self._literal_characters[character]

    def _matching(self, pattern: Pattern) -> str:
        return self._enclosed(self._term(pattern_tree(pattern), is_name=True))

    def _term(self, term: Term, is_name: bool) -> str:
        match term:
            case Atom():
                return self._atom(term, is_name)
            case Repeat(body, least, most):
                return repeated(self._term(body, is_name), least, most)
            case Group(options):
                sequences = (" ".join(self._term(one, is_name) for one in terms) or '""' for terms in options)
                return self._definitions.terminal(" | ".join(sequences))

    def _atom(self, atom: Atom, is_name: bool) -> str:
        if (atom, is_name) not in self._atoms:
            members = atom.characters(self._work)
            self._work.spend(_STEPS_PER_RANGE * len(members))
            is_free = not is_name and atom.is_class and any(stop > 0x80 for _, stop in members)
            regex = self._spellings(members, ALL if is_free else USUALLY_ESCAPED)
            self._atoms[atom, is_name] = self._definitions.terminal(regex)
        return self._atoms[atom, is_name]
