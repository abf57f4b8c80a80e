"""Everything that happens to a model call before it is queued: tokenizing, defaults and grammar compilation.

A call that can never succeed is refused here. Nothing here touches the engine, so any thread may run it.
"""

from typing import NamedTuple

from msgspec.structs import replace

from forkwright.grammar import Compiler, Grammar
from forkwright.grammar.constraint import TokenConstraint
from forkwright.grammar.prefill import Prefill, can_heal_prefill
from forkwright.grammar.quotes import Source
from forkwright.protocol import operations
from forkwright.protocol.errors import InputError
from forkwright.protocol.events import Checked, Context
from forkwright.protocol.operations import MAX_OPTIONS, Check, Constraint, Generate, Select
from forkwright.protocol.sampling import NO_LIMIT, Sampling
from forkwright.protocol.transcript import Text, Transcript, check_text
from forkwright.runtime.decoding.sampler import Sampler
from forkwright.runtime.decoding.selection import Selection, answers_to
from forkwright.runtime.decoding.state import DecodeConfig, DecodeState
from forkwright.runtime.engine.sequence import SequenceFactory
from forkwright.runtime.images.layout import PlacedImage
from forkwright.runtime.replies.constraint import ReplyConstraint
from forkwright.runtime.replies.markers import ReplyMarkers
from forkwright.runtime.replies.planning import ReplyPlanner
from forkwright.runtime.sessions.limits import ContextLimit
from forkwright.runtime.text.encoder import LONG_TEXT, Prompt
from forkwright.runtime.text.processor import TextProcessor
from forkwright.runtime.text.reasoning import ReasoningFormat

FREE_TEXT_TOKENS = 1024
"""The default `max_tokens` of unconstrained text, so that a model that loops does not fill the context."""

_CHARACTERS_PER_TURN = 128
"""Rendering one turn through a chat template takes about as long as tokenizing this much text."""


class PreparedGeneration(NamedTuple):
    """All of a call but its random numbers, so that forks which make the same call can share it."""

    request: Generate
    """With every default filled in."""
    prompt_tokens: int
    state: DecodeState
    """Never advanced: each call starts from a copy."""
    images: tuple[PlacedImage, ...]


class RequestPreparer:
    def __init__(
        self,
        text_processor: TextProcessor,
        compiler: Compiler,
        limit: ContextLimit,
        fast_forward: bool,
    ) -> None:
        self.vocabulary = text_processor.vocabulary
        self.limit = limit
        self._encoder = text_processor.encoder
        self._model_defaults = text_processor.defaults
        self._compiler = compiler
        reasoning = self._encoder.reasoning_format or ReasoningFormat.of_tokens(self.vocabulary.added_tokens)
        self._planner = ReplyPlanner(
            ReplyMarkers(self.vocabulary, self._encoder.reply_format, reasoning), compiler
        )
        self._fast_forward = fast_forward

    def is_quick(self, transcript: Transcript, request: Generate | None = None) -> bool:
        """Whether preparing a call takes only a few milliseconds: a short prompt, and no grammar."""
        if transcript.image_count:
            return False
        size = transcript.characters + _CHARACTERS_PER_TURN * len(transcript.turns)
        if request is None:
            return size <= LONG_TEXT
        has_grammar = request.constraint or self._is_reply(request, transcript)
        return not has_grammar and size + len(request.sampling.logit_bias or ()) <= LONG_TEXT

    def must_close_reasoning(self, request: Generate | Select, transcript: Transcript) -> bool:
        """Whether the call starts with its answer, which must not go in reasoning that the template opens."""
        if not (self._encoder.reasoning_format and transcript.open_role == "assistant"):
            return False
        return isinstance(request, Select) or self._planner.starts_with_answer(
            self._planner.as_reply(request, transcript)
        )

    def close_reasoning(self, transcript: Transcript) -> Transcript:
        return self._encoder.renderer.close_reasoning(transcript)

    def generation(self, request: Generate, defaults: Sampling, transcript: Transcript) -> PreparedGeneration:
        request = self._planner.as_reply(request, transcript)
        prompt, images = self._encode_prompt(transcript)
        sampling = self._resolve_sampling(request, defaults, len(prompt))
        reply = request.reply if self._is_reply(request, transcript) else None
        grammar = _compile(self._compiler, request.constraint) if request.constraint else None
        has_quotes = bool(grammar and grammar.has_quotes)
        # A quote's offsets come with its confidence, which needs log-probabilities.
        sampling = replace(sampling, logprobs=True) if has_quotes else sampling
        source = self._source(request, transcript, has_quotes)
        request = replace(request, sampling=sampling, reply=reply, source=source)
        config = self._decode_config(request, transcript, prompt)
        constraint = self._token_constraint(request, grammar, config, prompt, transcript)
        return PreparedGeneration(
            request, len(prompt), DecodeState(config, prompt[: config.base], constraint), images
        )

    def selection(
        self, request: Select, transcript: Transcript, new_sequence: SequenceFactory
    ) -> tuple[Selection, tuple[PlacedImage, ...]]:
        _check_options(request.options)
        if request.descriptions:
            transcript = transcript.with_note(_listing(request))
        prompt, images = self._encode_prompt(transcript)
        return Selection(
            prompt, self._encode_options(request, transcript), self.vocabulary, new_sequence
        ), images

    def describe(self, transcript: Transcript, with_tokens: bool) -> Context:
        ids = self._encoder.encode(transcript) if with_tokens else []
        left = self.limit.tokens - len(ids) if with_tokens else None
        return Context(self._encoder.text(transcript), transcript.messages(), ids, left)

    def check(self, request: Check) -> Checked:
        if len(request.text) > self.limit.characters:
            raise self.limit.error(f"the text to check has {len(request.text)} characters")
        return Checked(_compile(self._compiler, request.constraint).accepts(request.text))

    def _is_reply(self, request: Generate, transcript: Transcript) -> bool:
        return request.reply is not None and self._planner.is_needed(request.reply, transcript.tools)

    def _encode_prompt(self, transcript: Transcript) -> Prompt:
        prompt = self._encoder.prompt(transcript, limit=self.limit)
        if not prompt.ids:
            raise InputError("The prompt is empty: add text or a role before asking the model")
        if len(prompt.ids) > self.limit.tokens:
            raise self.limit.error(f"it has {len(prompt.ids)} tokens")
        return prompt

    def _encode_options(self, request: Select, transcript: Transcript) -> list[list[int]]:
        """For each option, the ids of the whole prompt with that option and the terminator."""
        ends_turn = request.terminator is None and transcript.open_role
        ending = self._encoder.turn_ending(transcript) if ends_turn else ""
        terminator = ("" if ending else "\n") if request.terminator is None else request.terminator
        texts = []
        for _, option in answers_to(request):
            if transcript.characters + len(option) + len(terminator) > self.limit.characters:
                raise self.limit.error(f"an option has {len(option)} characters")
            with_option = transcript.append(Text(option + terminator))
            texts.append(self._encoder.encode(with_option, ending, self.limit))
            if len(texts[-1]) > self.limit.tokens:
                raise self.limit.error(f"with the option {option!r:.40} it has {len(texts[-1])} tokens")
        return texts

    def _resolve_sampling(self, request: Generate, defaults: Sampling, prompt_tokens: int) -> Sampling:
        sampling = request.sampling.over(defaults).over(self._model_defaults)
        _check_token_ids(sampling, self.vocabulary.size)
        if request.constraint:
            # Only the grammar may end a constrained value, and nothing may keep it from ending.
            sampling = replace(sampling, stop=None, stop_token_ids=None, ignore_eos=None)
        ends_itself = request.constraint or request.reply
        least, most = _length_range(sampling, self.limit.tokens if ends_itself else FREE_TEXT_TOKENS)
        room = self.limit.tokens - prompt_tokens
        if least > room:
            raise self.limit.error(f"it has {prompt_tokens} tokens and needs room for {least} more")
        return replace(sampling, max_tokens=min(most, room))

    def _decode_config(self, request: Generate, transcript: Transcript, prompt: list[int]) -> DecodeConfig:
        sampling, vocabulary = request.sampling, self.vocabulary
        is_in_answer = transcript.open_role == "assistant" and not request.reply
        end_tokens = (*vocabulary.end_tokens, *(self._planner.answer_ends() if is_in_answer else ()))
        endings = (*(() if sampling.ignore_eos else end_tokens), *(sampling.stop_token_ids or ()))
        # Beams are compared token by token, so none may start earlier or run ahead.
        is_search = sampling.beam_width is not None
        # A prompt that is being scored must stay exactly as it was given.
        may_heal = sampling.prompt_logprobs is None and not is_search and not request.reply
        heals = may_heal and self._needs_healing(request, transcript, prompt)
        # A constrained value follows the turn's leading space, as if that were a healed token.
        is_spaced = may_heal if request.constraint else not is_search
        space = self._encoder.turn_start_space(transcript) if is_spaced else None
        return DecodeConfig(
            vocabulary=vocabulary,
            sampler=Sampler(sampling, endings),
            base=len(prompt) - heals,
            healed=prompt[-1] if heals else space if request.constraint else None,
            max_tokens=sampling.max_tokens or 0,
            endings=frozenset(endings),
            fast_forward=self._fast_forward and not is_search,
            space=space,
        )

    def _needs_healing(self, request: Generate, transcript: Transcript, prompt: list[int]) -> bool:
        if not (transcript.heals and len(prompt) > 1 and self.vocabulary.can_extend(prompt[-1])):
            return False
        if request.constraint:
            return not request.continues or can_heal_prefill(transcript.turns[-1].text)
        # Healing restricts the first token, so it must not rule out one that `logit_bias` favours.
        pieces, biases = self.vocabulary.token_bytes, request.sampling.logit_bias or {}
        return all(pieces[token].startswith(pieces[prompt[-1]]) for token, bias in biases.items() if bias > 0)

    def _source(self, request: Generate, transcript: Transcript, is_needed: bool) -> str:
        source = transcript.last_user_text if request.source is None else request.source
        if source is None and is_needed:
            raise InputError("The schema has a quote, but there is no user turn to quote: pass source=")
        if len(source or "") > self.limit.characters:
            raise self.limit.error(f"its source has {len(source or '')} characters")
        check_text(request.source or "")
        return source or ""

    def _token_constraint(
        self,
        request: Generate,
        grammar: Grammar | None,
        config: DecodeConfig,
        prompt: list[int],
        transcript: Transcript,
    ) -> TokenConstraint | None:
        if not (grammar or request.reply):
            return None
        source = Source(request.source or "")
        grammar = grammar and grammar.quoting(source)
        if request.reply:
            return ReplyConstraint(self._planner.plan(request, transcript.tools, prompt, grammar, source))
        assert grammar
        budget = config.max_tokens if request.on_budget == "close" else None
        if request.continues and transcript.is_open:
            text, reasoning = transcript.turns[-1].text, self._encoder.reasoning_format
            is_json = isinstance(request.constraint, operations.JsonSchema)
            prefill = Prefill(reasoning.answer_in(text) if reasoning else text, grammar, is_json)
            return prefill.guide(self.vocabulary, config.healed, budget)
        return grammar.guide(config.healed, budget)


def _check_options(options: tuple[str, ...]) -> None:
    if not 0 < len(options) <= MAX_OPTIONS:
        raise InputError(f"select needs from 1 to {MAX_OPTIONS} options, not {len(options)}")
    if len(set(options)) < len(options):
        repeated = next(option for index, option in enumerate(options) if option in options[:index])
        raise InputError(f"select's options must differ, but {repeated!r} is there twice")


def _listing(request: Select) -> str:
    if len(request.descriptions) != len(request.options):
        raise InputError("select needs a description for each option, or none")
    pairs = zip(request.options, request.descriptions, strict=True)
    lines = [f"- {option}: {description}" if description else f"- {option}" for option, description in pairs]
    check_text(listing := "\n".join(["Answer with one of these:", *lines]))
    return listing


def _check_token_ids(sampling: Sampling, vocabulary_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (token := max(getattr(sampling, name) or [0])) >= vocabulary_size:
            raise InputError(f"{name} names token {token}, but the vocabulary ends at {vocabulary_size - 1}")


def _length_range(sampling: Sampling, default: int) -> tuple[int, int]:
    """How many output tokens the call needs room for, and how many it may use."""
    least, most = sampling.min_tokens or 0, sampling.max_tokens
    if most is None:
        return max(least, 1), max(least, default)
    if least > most:
        raise InputError(f"min_tokens={least} is more than max_tokens={most}")
    if sampling.ignore_eos and most < NO_LIMIT and not (sampling.stop or sampling.stop_token_ids):
        return most, most
    return max(least, min(most, 1)), most


def _compile(compiler: Compiler, constraint: Constraint) -> Grammar:
    match constraint:
        case operations.JsonSchema(schema, declared_only):
            return compiler.json_schema(schema, declared_only=declared_only)
        case operations.Regex(pattern):
            return compiler.regex(pattern)
        case operations.Ebnf(text):
            return compiler.ebnf(text)
        case operations.Choice(options):
            return compiler.choice(options)
