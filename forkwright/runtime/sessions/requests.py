"""Runs a branch's model calls as engine jobs, and adds their output to its transcript."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from forkwright.protocol.errors import ConstraintError, InputError
from forkwright.protocol.events import Context, Delta, Details, Started, Usage
from forkwright.protocol.operations import Describe, Generate, Request, Select
from forkwright.protocol.transcript import Text, Tokens, Transcript
from forkwright.runtime.decoding.beams import BeamSearch
from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.decoding.sampler import random_stream
from forkwright.runtime.decoding.state import DecodeState
from forkwright.runtime.engine.job import Job
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.images.layout import PlacedImage
from forkwright.runtime.replies.generation import ReplyGeneration
from forkwright.runtime.sessions.checkpoints import ForkPoint, turn_ends
from forkwright.runtime.sessions.context import SessionContext
from forkwright.runtime.sessions.tracer import Origins, Tracer

_MAX_FORK_POINTS = 4


class RequestRunner:
    """Runs one branch's calls. It keeps the pages of the latest, since the next will extend them."""

    def __init__(self, session: SessionContext, path: tuple[int, ...]) -> None:
        self.path = path
        self.tracer = Tracer(session.preparer.vocabulary)
        self.fork_points: tuple[ForkPoint, ...] = ()
        """The forks since the latest call."""
        self._session = session
        self._engine = session.engine
        self._preparer = session.preparer
        self._held: list[Sequence] = []
        self._images: tuple[PlacedImage, ...] = ()
        """Those in the latest call's prompt."""
        self._needs_checkpoints = session.engine.scheduler.cache.needs_checkpoints

    async def generate(self, request: Generate, transcript: Transcript) -> tuple[Details, Transcript]:
        self.tracer.begin()
        prepared = await self._session.prepare(request, transcript).result()
        request = replace(prepared.request, state=request.state, id=request.id)
        state = prepared.state.fork_with_stream(self._random_stream(request))
        self._images = prepared.images
        if request.sampling.beam_width:
            return await self._beam_search(request, transcript, state)
        self._report_started(request, prepared.prompt_tokens)
        on_delta = self._session.listener if self._session.options.stream else None
        sequence = self._new_sequence(state.tokens, state.config.base - 1)
        job = (ReplyGeneration if request.reply else Generation)(request, state, sequence, on_delta)
        await self._run_jobs([job], job.usage)
        return self._finish(request, state, job.details()), job.extend(transcript)

    async def select(self, request: Select, transcript: Transcript) -> tuple[Details, Transcript]:
        self.tracer.begin()
        prepare = partial(self._preparer.selection, request, transcript, self._new_sequence)
        selection, self._images = await self._session.workers.start(prepare).result()
        prompt = selection.prompt
        self._report_started(request, len(prompt))
        await self._run_jobs(list(selection.jobs), selection.usage)
        details = selection.details(request)
        self._trace(request, prompt[: selection.start], (("selected", token) for token in details.token_ids))
        return details, transcript.append(Text(details.text, heals=False))

    async def describe(self, request: Describe, transcript: Transcript) -> Context:
        describe = partial(self._preparer.describe, transcript, request.with_tokens)
        return await self._session.workers.start(describe, self._preparer.is_quick(transcript)).result()

    def note_fork(self, transcript: Transcript) -> None:
        if self._needs_checkpoints:
            self.fork_points = (*self.fork_points, ForkPoint(transcript))[-_MAX_FORK_POINTS:]

    def release(self) -> None:
        for sequence in self._held:
            self._engine.release(sequence)
        self._held = []

    async def _beam_search(
        self, request: Generate, transcript: Transcript, state: DecodeState
    ) -> tuple[Details, Transcript]:
        if request.reply or request.on_budget == "close":
            raise InputError("Beam search cannot be used with tools, reasoning or on_budget='close'")
        search, usage = BeamSearch(state, request.sampling), Usage()
        self._report_started(request, state.config.base)
        while jobs := search.expansions(self._new_sequence):
            usage += await self._run_jobs(list(jobs), search.round_usage)
            search.advance(jobs)
        details = search.details()
        self._session.usage += details.usage
        details = self._finish(request, search.best.state, replace(details, usage=usage + details.usage))
        if self._session.options.stream:
            self._session.listener(Delta(request.id, details.text, details.token_ids, details.logprobs))
        return details, transcript.append(Tokens(details.text, tuple(details.token_ids)))

    async def _run_jobs(self, jobs: list[Job], usage: Callable[[], Usage]) -> Usage:
        try:
            if sequences := [job.sequence for job in jobs if not job.finished]:
                await self._make_ready(sequences)
            await self._engine.complete(*jobs)
        finally:
            used = usage()
            self._session.usage += used
        self.release()
        self._held = [job.sequence for job in jobs]
        return used

    async def _make_ready(self, sequences: list[Sequence]) -> None:
        if self._images:
            images = await self._session.images.encode(self._images, self._session.namespace.salt)
            for sequence in sequences:
                sequence.images = images
        if self._needs_checkpoints:
            await self._request_checkpoints(sequences)
        for prefetch in self._session.prefetchers:
            await prefetch(sequences[0])

    async def _request_checkpoints(self, sequences: list[Sequence]) -> None:
        prompt, forks, self.fork_points = sequences[0].tokens, self.fork_points, ()
        positions = turn_ends(prompt, self._preparer.vocabulary.end_tokens)
        positions += [await fork.position_in(prompt, self._session) for fork in forks]
        for sequence in sequences:
            sequence.checkpoints.update(positions)

    def _finish(self, request: Generate, state: DecodeState, details: Details) -> Details:
        self._trace(request, state.tokens[: state.config.base], state.token_origins())
        if state.is_cut and request.on_budget != "cut":
            limit, budget = self._preparer.limit, f"max_tokens={state.config.max_tokens}"
            if is_context_full := len(state.tokens) >= limit.tokens:
                budget += f", all that is left of the {limit.tokens} tokens that {limit.source} holds"
            # A reply's `text` is only its answer, so it lacks the reasoning or the tool call that was cut.
            is_cut_in_value = request.constraint and details.text
            written = state.config.vocabulary.display_text(state.tokens[state.output_start :])
            text = details.text if is_cut_in_value else written
            error = ConstraintError(f"The value was cut off by its token budget ({budget})", text)
            if is_context_full:  # An error's own attributes go into HTTP bodies.
                error._is_context_full = True
            raise error
        return details

    def _random_stream(self, request: Generate) -> bytes:
        seed = self._session.seed if request.sampling.seed is None else request.sampling.seed
        return random_stream(seed, self._session.options.index, self.path)

    def _new_sequence(self, tokens: list[int], wanted_from: int) -> Sequence:
        session = self._session
        sequence = Sequence(tokens, wanted_from, session.namespace, session.adapter, session.options.priority)
        self.tracer.watch(sequence)
        return sequence

    def _report_started(self, request: Request, prompt_tokens: int) -> None:
        if self._session.options.stream:
            self._session.listener(Started(request.id, prompt_tokens))

    def _trace(self, request: Request, prompt: list[int], output: Origins) -> None:
        if self._session.options.trace:
            self._session.listener(self.tracer.end(request.id, prompt, self._images, output))
