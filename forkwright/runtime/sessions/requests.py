"""Model calls: from a request and a transcript to jobs for the engine, and back to a longer transcript."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from forkwright.protocol import operations
from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import ConstraintError, InputError
from forkwright.protocol.events import Context, Delta, Details, Started, Usage
from forkwright.protocol.operations import MAX_OPTIONS, Generate, Select, SessionOptions
from forkwright.radix import Namespace
from forkwright.runtime.context import EngineContext
from forkwright.runtime.decoding.beams import BeamSearch
from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.decoding.sampler import random_stream
from forkwright.runtime.decoding.selection import Selection
from forkwright.runtime.decoding.state import DecodeState
from forkwright.runtime.engine.engine import Job
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.replies.generation import ReplyGeneration
from forkwright.runtime.sessions.preparation import make_constraint, make_decode_config, resolve_sampling
from forkwright.runtime.sessions.tracer import Origins, Tracer
from forkwright.runtime.text.encoder import LONG_TEXT
from forkwright.runtime.text.transcript import Text, Tokens, Transcript

T = TypeVar("T")


@dataclass
class SessionContext:
    """What the branches of one session share."""

    context: EngineContext
    options: SessionOptions
    namespace: Namespace
    adapter: int
    seed: int
    listener: Listener
    usage: Usage = field(default_factory=Usage)


class RequestRunner:
    """Makes one branch's calls, and holds the pages of the latest for the next."""

    def __init__(self, session: SessionContext, path: tuple[int, ...]) -> None:
        self.path = path
        self._session = session
        self._context = session.context
        self._held: list[Sequence] = []
        self.tracer = Tracer(session.context.text_processor.vocabulary)

    async def generate(self, request: Generate, transcript: Transcript) -> tuple[Details, Transcript]:
        self.tracer.begin()
        prompt = await self._encode(transcript)
        request = resolve_sampling(self._context, request, self._session.options.defaults, len(prompt))
        if request.reply and not self._context.planner.is_needed(request.reply, transcript.tools):
            request = replace(request, reply=None)
        state = await self._writer(request, transcript, prompt)
        if request.sampling.beam_width:
            return await self._search(request, transcript, state)
        self._announce(request, len(prompt))
        report = self._session.listener if self._session.options.stream else None
        sequence = self._sequence(state.tokens, state.config.base - 1)
        job = (ReplyGeneration if request.reply else Generation)(request, state, sequence, report)
        await self._complete([job], job.usage)
        return self._concluded(request, state, job.details()), job.extend(transcript)

    async def select(self, request: Select, transcript: Transcript) -> tuple[Details, Transcript]:
        self.tracer.begin()
        _check_options(request.options)
        prompt = await self._encode(transcript)
        texts = await self._in_worker(lambda: self._encode_options(request, transcript))
        selection = Selection(prompt, texts, self._context.text_processor.vocabulary, self._sequence)
        self._announce(request, len(prompt))
        await self._complete(list(selection.jobs), selection.usage)
        details = selection.details(request.options)
        self._trace(request, prompt[: selection.start], (("selected", token) for token in details.token_ids))
        return details, transcript.append(Text(details.text, heals=False))

    async def describe(self, request: operations.Describe, transcript: Transcript) -> Context:
        encoder = self._context.text_processor.encoder
        ids = await self._in_worker(partial(encoder.encode, transcript)) if request.with_tokens else []
        return Context(encoder.text(transcript), transcript.messages(), ids)

    def release(self) -> None:
        for sequence in self._held:
            self._context.engine.release(sequence)
        self._held = []

    async def _search(
        self, request: Generate, transcript: Transcript, state: DecodeState
    ) -> tuple[Details, Transcript]:
        if request.reply or request.on_budget == "close":
            raise InputError("Beam search cannot be used with tools, reasoning or on_budget='close'")
        search, usage = BeamSearch(state, request.sampling), Usage()
        self._announce(request, state.config.base)
        while jobs := search.expansions(self._sequence):
            usage += await self._complete(list(jobs), search.round_usage)
            search.advance(jobs)
        details = search.details()
        self._session.usage += details.usage
        details = self._concluded(request, search.best.state, replace(details, usage=usage + details.usage))
        if self._session.options.stream:
            self._session.listener(Delta(request.id, details.text, details.token_ids, details.logprobs))
        return details, transcript.append(Tokens(details.text, tuple(details.token_ids)))

    def _concluded(self, request: Generate, state: DecodeState, details: Details) -> Details:
        self._trace(request, state.tokens[: state.config.base], state.origins())
        if state.is_cut and request.on_budget != "cut":
            budget = f"max_tokens={state.config.max_tokens}"
            raise ConstraintError(f"The value was cut off by its token budget ({budget})", details.text)
        return details

    def _trace(self, request: operations.Request, prompt: list[int], output: Origins) -> None:
        if self._session.options.trace:
            self._session.listener(self.tracer.end(request.id, prompt, output))

    async def _writer(self, request: Generate, transcript: Transcript, prompt: list[int]) -> DecodeState:
        seed = self._session.seed if request.sampling.seed is None else request.sampling.seed
        stream = random_stream(seed, self._session.options.index, self.path)
        config = make_decode_config(self._context, request, prompt, stream, transcript)
        compile_guide = partial(make_constraint, self._context, request, config, prompt, transcript.tools)
        constraint = await self._in_worker(compile_guide) if request.constraint or request.reply else None
        return DecodeState(config, prompt[: config.base], constraint)

    async def _complete(self, jobs: list[Job], usage: Callable[[], Usage]) -> Usage:
        try:
            await self._context.engine.complete(*jobs)
        finally:
            used = usage()
            self._session.usage += used
        self.release()
        self._held = [job.sequence for job in jobs]
        return used

    def _sequence(self, tokens: list[int], wanted_from: int) -> Sequence:
        session = self._session
        sequence = Sequence(tokens, wanted_from, session.namespace, session.adapter, session.options.priority)
        self.tracer.watch(sequence)
        return sequence

    def _announce(self, request: operations.Request, prompt_tokens: int) -> None:
        if self._session.options.stream:
            self._session.listener(Started(request.id, prompt_tokens))

    async def _in_worker(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._context.workers, work)

    async def _encode(self, transcript: Transcript) -> list[int]:
        encode = partial(self._context.text_processor.encoder.encode, transcript)
        prompt = await self._in_worker(encode) if transcript.characters > LONG_TEXT else encode()
        if not prompt:
            raise InputError("The prompt is empty: add text or a role before asking the model")
        if len(prompt) > self._context.max_context:
            raise self._context.too_long(f"it has {len(prompt)} tokens")
        return prompt

    def _encode_options(self, request: Select, transcript: Transcript) -> list[list[int]]:
        encoder = self._context.text_processor.encoder
        ending = (
            encoder.turn_ending(transcript) if request.terminator is None and transcript.open_role else ""
        )
        terminator = ("" if ending else "\n") if request.terminator is None else request.terminator
        texts = []
        for option in request.options:
            if transcript.characters + len(option) + len(terminator) > self._context.max_characters:
                raise self._context.too_long(f"an option has {len(option)} characters")
            texts.append(encoder.encode(transcript.append(Text(option + terminator)), ending))
            if len(texts[-1]) > self._context.max_context:
                raise self._context.too_long(f"with the option {option!r:.40} it has {len(texts[-1])} tokens")
        return texts


def _check_options(options: tuple[str, ...]) -> None:
    if not 0 < len(options) <= MAX_OPTIONS:
        raise InputError(f"select needs from 1 to {MAX_OPTIONS} options, not {len(options)}")
    if len(set(options)) < len(options):
        repeated = next(option for index, option in enumerate(options) if option in options[:index])
        raise InputError(f"select's options must differ, but {repeated!r} is there twice")
