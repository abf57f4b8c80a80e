"""Works out, before a generation is queued, what it may do; and refuses one that can never be done."""

from msgspec.structs import replace

from forkwright.grammar import Compiler, Grammar
from forkwright.grammar.constraint import TokenConstraint
from forkwright.protocol import operations
from forkwright.protocol.errors import InputError
from forkwright.protocol.operations import Constraint, Generate
from forkwright.protocol.sampling import Sampling
from forkwright.protocol.tools import ToolSpec
from forkwright.runtime.context import EngineContext
from forkwright.runtime.decoding.sampler import Sampler
from forkwright.runtime.decoding.state import DecodeConfig
from forkwright.runtime.replies.constraint import ReplyConstraint
from forkwright.runtime.text.transcript import Transcript

FREE_TEXT_TOKENS = 1024
"""The budget of free text when nobody has set one, lest a model that loops fill the whole context."""


def resolve_sampling(
    context: EngineContext, request: Generate, defaults: Sampling, prompt_tokens: int
) -> Generate:
    """The request with every default filled in, and a `max_tokens` that fits."""
    sampling = request.sampling.over(defaults).over(context.text_processor.defaults)
    size = context.text_processor.vocabulary.size
    for name in ("logit_bias", "stop_token_ids"):
        if (token := max(getattr(sampling, name) or [0])) >= size:
            raise InputError(f"{name} names token {token}, but the vocabulary ends at {size - 1}")
    if request.constraint:
        # The grammar wins: nothing else may end a value early, or keep it from ending.
        sampling = replace(sampling, stop=None, stop_token_ids=None, ignore_eos=None)
    ends_itself = request.constraint or request.reply
    least, most = _length_range(sampling, context.max_context if ends_itself else FREE_TEXT_TOKENS)
    room = context.max_context - prompt_tokens
    if least > room:
        raise context.too_long(f"it has {prompt_tokens} tokens and needs room for {least} more")
    return replace(request, sampling=replace(sampling, max_tokens=min(most, room)))


def make_decode_config(
    context: EngineContext, request: Generate, prompt: list[int], stream: bytes, transcript: Transcript
) -> DecodeConfig:
    sampling, vocabulary = request.sampling, context.text_processor.vocabulary
    endings = (*(() if sampling.ignore_eos else vocabulary.end_tokens), *(sampling.stop_token_ids or ()))
    # A prompt that is being scored must stay exactly as it was given.
    # Beams are compared token for token, so none may start earlier or run ahead.
    searches = sampling.beam_width is not None
    may_heal = sampling.prompt_logprobs is None and not searches and not request.reply
    # Nor may healing take the first place from a token that a bias asks for.
    favoured = [
        vocabulary.token_bytes[token] for token, bias in (sampling.logit_bias or {}).items() if bias > 0
    ]
    last = vocabulary.token_bytes[prompt[-1]]
    is_led = not request.constraint and any(not piece.startswith(last) for piece in favoured)
    is_partial = transcript.heals and len(prompt) > 1 and vocabulary.can_extend(prompt[-1])
    heals = may_heal and is_partial and not is_led
    # A value is written after the turn's space, as if that were healed. Free text may start as it likes.
    is_spaced = may_heal if request.constraint else not searches
    space = context.text_processor.encoder.awaited_space(transcript) if is_spaced else None
    return DecodeConfig(
        vocabulary=vocabulary,
        sampler=Sampler(sampling, stream, endings),
        base=len(prompt) - heals,
        healed=prompt[-1] if heals else space if request.constraint else None,
        max_tokens=sampling.max_tokens or 0,
        endings=frozenset(endings),
        fast_forward=context.options.fast_forward and not searches,
        space=space,
    )


def make_constraint(
    context: EngineContext,
    request: Generate,
    config: DecodeConfig,
    prompt: list[int],
    tools: tuple[ToolSpec, ...],
) -> TokenConstraint:
    """Compiles, so it belongs on a worker thread."""
    grammar = _compile(context.compiler, request.constraint) if request.constraint else None
    if request.reply:
        return ReplyConstraint(context.planner.plan(request, tools, prompt, grammar))
    assert grammar
    return grammar.guide(config.healed, config.max_tokens if request.on_budget == "close" else None)


def _length_range(sampling: Sampling, default: int) -> tuple[int, int]:
    least, most = sampling.min_tokens or 0, sampling.max_tokens
    if most is None:
        return max(least, 1), max(least, default)
    if least > most:
        raise InputError(f"min_tokens={least} is more than max_tokens={most}")
    if sampling.ignore_eos and not (sampling.stop or sampling.stop_token_ids):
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
