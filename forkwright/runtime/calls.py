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
from forkwright.runtime.beams import BeamSearch
from forkwright.runtime.engine import Job
from forkwright.runtime.generation import Generation
from forkwright.runtime.host import Host
from forkwright.runtime.replies.generation import ReplyGeneration
from forkwright.runtime.rules import make_guide, make_rules, settle
from forkwright.runtime.sampler import random_stream
from forkwright.runtime.selection import Selection
from forkwright.runtime.sequence import Sequence
from forkwright.runtime.text.encoder import LONG_TEXT
from forkwright.runtime.text.transcript import Text, Tokens, Transcript
from forkwright.runtime.tracer import Origins, Tracer
from forkwright.runtime.writer import Writer

T = TypeVar("T")


@dataclass
class Scope:
    """What the branches of one session share."""

    host: Host
    options: SessionOptions
    namespace: Namespace
    adapter: int
    seed: int
    listener: Listener
    usage: Usage = field(default_factory=Usage)


class Caller:
    """Makes one branch's calls, and holds the pages of the latest for the next."""

    def __init__(self, scope: Scope, path: tuple[int, ...]) -> None:
        self.path = path
        self._scope = scope
        self._host = scope.host
        self._held: list[Sequence] = []
        self.tracer = Tracer(scope.host.language)

    async def generate(self, request: Generate, transcript: Transcript) -> tuple[Details, Transcript]:
        self.tracer.begin()
        prompt = await self._encode(transcript)
        request = settle(self._host, request, self._scope.options.defaults, len(prompt))
        if request.reply and not self._host.planner.is_needed(request.reply, transcript.tools):
            request = replace(request, reply=None)
        writer = await self._writer(request, transcript, prompt)
        if request.sampling.beam_width:
            return await self._search(request, transcript, writer)
        self._announce(request, len(prompt))
        report = self._scope.listener if self._scope.options.stream else None
        sequence = self._sequence(writer.tokens, writer.rules.base - 1)
        job = (ReplyGeneration if request.reply else Generation)(request, writer, sequence, report)
        await self._complete([job], job.usage)
        return self._concluded(request, writer, job.details()), job.extend(transcript)

    async def select(self, request: Select, transcript: Transcript) -> tuple[Details, Transcript]:
        self.tracer.begin()
        _check_options(request.options)
        prompt = await self._encode(transcript)
        texts = await self._in_worker(lambda: self._encode_options(request, transcript))
        selection = Selection(prompt, texts, self._host.language.vocabulary, self._sequence)
        self._announce(request, len(prompt))
        await self._complete(list(selection.jobs), selection.usage)
        details = selection.details(request.options)
        self._trace(request, prompt[: selection.start], (("selected", token) for token in details.token_ids))
        return details, transcript.append(Text(details.text, heals=False))

    async def describe(self, request: operations.Describe, transcript: Transcript) -> Context:
        encoder = self._host.language.encoder
        ids = await self._in_worker(partial(encoder.encode, transcript)) if request.with_tokens else []
        return Context(encoder.text(transcript), transcript.messages(), ids)

    def release(self) -> None:
        for sequence in self._held:
            self._host.engine.release(sequence)
        self._held = []

    async def _search(
        self, request: Generate, transcript: Transcript, writer: Writer
    ) -> tuple[Details, Transcript]:
        if request.reply or request.on_budget == "close":
            raise InputError("Beam search cannot be used with tools, reasoning or on_budget='close'")
        search, usage = BeamSearch(writer, request.sampling), Usage()
        self._announce(request, writer.rules.base)
        while jobs := search.expansions(self._sequence):
            usage += await self._complete(list(jobs), search.round_usage)
            search.advance(jobs)
        details = search.details()
        self._scope.usage += details.usage
        details = self._concluded(request, search.best.writer, replace(details, usage=usage + details.usage))
        if self._scope.options.stream:
            self._scope.listener(Delta(request.id, details.text, details.token_ids, details.logprobs))
        return details, transcript.append(Tokens(details.text, tuple(details.token_ids)))

    def _concluded(self, request: Generate, writer: Writer, details: Details) -> Details:
        self._trace(request, writer.tokens[: writer.rules.base], writer.origins())
        if writer.is_cut and request.on_budget != "cut":
            budget = f"max_tokens={writer.rules.max_tokens}"
            raise ConstraintError(f"The value was cut off by its token budget ({budget})", details.text)
        return details

    def _trace(self, request: operations.Request, prompt: list[int], output: Origins) -> None:
        if self._scope.options.trace:
            self._scope.listener(self.tracer.end(request.id, prompt, output))

    async def _writer(self, request: Generate, transcript: Transcript, prompt: list[int]) -> Writer:
        seed = self._scope.seed if request.sampling.seed is None else request.sampling.seed
        stream = random_stream(seed, self._scope.options.index, self.path)
        rules = make_rules(self._host, request, prompt, stream, transcript)
        compile_guide = partial(make_guide, self._host, request, rules, prompt, transcript.tools)
        guide = await self._in_worker(compile_guide) if request.constraint or request.reply else None
        return Writer(rules, prompt[: rules.base], guide)

    async def _complete(self, jobs: list[Job], usage: Callable[[], Usage]) -> Usage:
        try:
            await self._host.engine.complete(*jobs)
        finally:
            used = usage()
            self._scope.usage += used
        self.release()
        self._held = [job.sequence for job in jobs]
        return used

    def _sequence(self, tokens: list[int], wanted_from: int) -> Sequence:
        scope = self._scope
        sequence = Sequence(tokens, wanted_from, scope.namespace, scope.adapter, scope.options.priority)
        self.tracer.watch(sequence)
        return sequence

    def _announce(self, request: operations.Request, prompt_tokens: int) -> None:
        if self._scope.options.stream:
            self._scope.listener(Started(request.id, prompt_tokens))

    async def _in_worker(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._host.workers, work)

    async def _encode(self, transcript: Transcript) -> list[int]:
        encode = partial(self._host.language.encoder.encode, transcript)
        prompt = await self._in_worker(encode) if transcript.characters > LONG_TEXT else encode()
        if not prompt:
            raise InputError("The prompt is empty: add text or a role before asking the model")
        if len(prompt) > self._host.max_context:
            raise self._host.too_long(f"it has {len(prompt)} tokens")
        return prompt

    def _encode_options(self, request: Select, transcript: Transcript) -> list[list[int]]:
        encoder = self._host.language.encoder
        ending = (
            encoder.turn_ending(transcript) if request.terminator is None and transcript.open_role else ""
        )
        terminator = ("" if ending else "\n") if request.terminator is None else request.terminator
        texts = []
        for option in request.options:
            if transcript.characters + len(option) + len(terminator) > self._host.max_characters:
                raise self._host.too_long(f"an option has {len(option)} characters")
            texts.append(encoder.encode(transcript.append(Text(option + terminator)), ending))
            if len(texts[-1]) > self._host.max_context:
                raise self._host.too_long(f"with the option {option!r:.40} it has {len(texts[-1])} tokens")
        return texts


def _check_options(options: tuple[str, ...]) -> None:
    if not 0 < len(options) <= MAX_OPTIONS:
        raise InputError(f"select needs from 1 to {MAX_OPTIONS} options, not {len(options)}")
    if len(set(options)) < len(options):
        repeated = next(option for index, option in enumerate(options) if option in options[:index])
        raise InputError(f"select's options must differ, but {repeated!r} is there twice")
