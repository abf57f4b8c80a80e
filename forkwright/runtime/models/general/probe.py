"""Decides whether a model can run over pages, by trying a stand-in for it. No weights are needed.

Packing is right if tokens meet only in attention. So here each token attends only to itself, and must then
get the same queries, keys, values and logits among shuffled tokens as it does in a plain forward pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.general.classes import find_model_class
from forkwright.runtime.models.general.limits import context_limit, selected_keys
from forkwright.runtime.models.general.model import AttentionLayer, GeneralModel
from forkwright.runtime.models.general.packing import AttentionCall, MaskRule, PackedModel
from forkwright.runtime.models.general.stand_in import LowRankProducts, build_stand_in

_TOKENS = [5, 11, 7, 13, 9, 6]
"""The first half starts a context, and the second half ends it."""
_SHUFFLE = [4, 2, 0, 5, 3, 1]
_TOLERANCE = 1e-4

_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position", "indices", "block_indices"}
_STATEFUL_LAYERS = ("linear", "mamba", "conv", "recurrent", "hybrid", "compressed")
_CPU = torch.device("cpu")


class _Trace(NamedTuple):
    """One forward pass. Each of its activations has the tokens on its first axis."""

    layers: list[AttentionLayer]
    activations: list[Tensor]
    modules: list[nn.Module]


def probe(config: Any, untuned_reason: str) -> GeneralModel:
    model_class = find_model_class(config)
    _check_kind(model_class, config.get_text_config())
    try:
        return _describe(model_class, config, untuned_reason)
    except ModelError:
        raise
    except Exception as error:  # Code that needs more than keys and values fails in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{model_class.__name__} does not run over a paged cache ({type(error).__name__}: {cause:.200})"
        ) from error


def _check_kind(model_class: Any, config: Any) -> None:
    """The stand-in would fail too, but more slowly and with a less clear reason."""
    for layer_type in map(str, getattr(config, "layer_types", None) or ()):
        if any(word in layer_type for word in _STATEFUL_LAYERS):
            raise ModelError(f"its {layer_type} layers keep a state besides each token's key and value")
    if not model_class._can_set_attn_implementation():
        raise ModelError(f"{model_class.__name__} does not use transformers' attention interface")


def _describe(model_class: Any, config: Any, untuned_reason: str) -> GeneralModel:
    limit, model = context_limit(config.get_text_config()), build_stand_in(model_class, config)
    called: set[nn.Module] = set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    with LowRankProducts() as products:
        plain = _plain_trace(model, limit.tokens)
        active_parameters = products.multiplications // len(_TOKENS)
        has_row_offsets = _check_packing(model, limit.tokens, plain)
        if len(set(plain.modules)) < len(plain.modules):
            _check_loops(PackedModel(model, False), len(plain.modules))
    unused = tuple(_unused_modules(model, called))
    return GeneralModel(
        model_class=model_class,
        config=config,
        vocabulary_size=plain.activations[-1].shape[-1],
        max_context=limit.tokens,
        layers=tuple(plain.layers),
        unused_modules=unused,
        parameters=_count_parameters(model)
        - sum(_count_parameters(model.get_submodule(each)) for each in unused),
        active_parameters=active_parameters,
        has_row_offsets=has_row_offsets,
        context_limit=limit.reason,
        untuned_reason=untuned_reason,
    )


def _plain_trace(model: Any, context: int) -> _Trace:
    packed, half, traces = PackedModel(model, False), len(_TOKENS) // 2, []
    for tokens, start in ((_TOKENS[:half], 0), (_TOKENS[half:], context - half)):
        recorder = _Recorder(packed, half, context, is_first=start == 0)
        traces.append(recorder.finish(packed.unpacked_logits(torch.tensor(tokens), start, recorder.attend)))
    first, last = traces
    if not first.layers:
        raise ModelError(f"{type(model).__name__} does not use transformers' attention interface")
    pairs = zip(first.activations, last.activations, strict=True)
    return first._replace(activations=list(map(torch.cat, pairs)))


def _check_packing(model: Any, context: int, plain: _Trace) -> bool:
    """Returns whether the model takes a cache length for each row."""
    try:
        has_row_offsets, packed = True, _packed_trace(PackedModel(model, True), context)
    except (RuntimeError, TypeError):
        has_row_offsets, packed = False, _packed_trace(PackedModel(model, False), context)
    for expected, found in zip(plain.activations, packed.activations, strict=True):
        if not _is_close(expected[_SHUFFLE], found):
            raise ModelError(
                f"{type(model).__name__} mixes tokens outside attention, or does not follow given positions"
            )
    return has_row_offsets


def _check_loops(model: PackedModel, calls: int) -> None:
    """Each pass through a looped layer gets pages of its own, so it must not read another pass's keys."""
    first_keys: list[Tensor] = []

    def attend(call: AttentionCall) -> Tensor:
        first_keys.append(call.keys[:, :, 0].clone())
        keys, values = call.keys[:, :, -1:], call.values[:, :, -1:]
        return model.attention(call, call.queries, keys, values, torch.ones(1, 1, 1, 1, dtype=torch.bool))

    model.decode(torch.tensor(_TOKENS[:2]), attend)
    if not all(map(_is_close, first_keys[:calls], first_keys[calls:])):
        raise ModelError("its looped layers read the keys of another pass through the loop")


def _packed_trace(model: PackedModel, context: int) -> _Trace:
    count, half = len(_TOKENS), len(_TOKENS) // 2
    tokens, positions = torch.tensor([_TOKENS, [*range(half), *range(context - half, context)]])[:, _SHUFFLE]
    recorder = _Recorder(model, count, context)
    backwards = model.logits(tokens, positions, torch.arange(count).flip(0), recorder.attend)
    return recorder.finish(backwards.flip(0))


class _Recorder:
    def __init__(self, model: PackedModel, rows: int, context: int, is_first: bool = False) -> None:
        """`is_first` says that the rows are the start of one sequence."""
        self._is_first = is_first
        self._model = model
        self._rows = rows
        self._context = context
        self._trace = _Trace([], [], [])

    def attend(self, call: AttentionCall) -> Tensor:
        inputs = call.queries, call.keys, call.values
        _check_arguments(call, self._rows)
        _check_causal(call.rule, self._rows, self._rows if self._is_first else self._context)
        if self._is_first:
            self._check_order_free(call)
            _check_selection(call, self._rows)
        window = call.rule.window if (call.rule.window or 0) < self._context else None
        key_shape, value_shape = ((each.shape[1], each.shape[3]) for each in inputs[1:])
        self._trace.layers.append(AttentionLayer(key_shape, value_shape, window))
        self._trace.modules.append(call.module)
        self._trace.activations.extend(each[0].transpose(0, 1).clone() for each in inputs)
        return self._model.attention(call, *inputs, torch.eye(self._rows, dtype=torch.bool)[None, None])

    def finish(self, logits: Tensor) -> _Trace:
        self._trace.activations.append(logits)
        return self._trace

    def _check_order_free(self, call: AttentionCall) -> None:
        """A model's own attention function could take positions from the order of its keys."""
        mask = torch.ones(1, 1, self._rows, self._rows, dtype=torch.bool)
        queries = call.queries / (call.queries.norm() * call.keys.norm() + 1)
        forwards = self._model.attention(call, queries, call.keys, call.values, mask)
        backwards = self._model.attention(call, queries, call.keys.flip(2), call.values.flip(2), mask)
        if not _is_close(forwards, backwards):
            raise ModelError("its attention function depends on more than queries, keys and values")


def _check_arguments(call: AttentionCall, rows: int) -> None:
    if any(each.shape[::2] != (1, rows) for each in (call.queries, call.keys, call.values)):
        raise ModelError("its attention does not have one key and one value for each token")
    if call.is_sparse and not selected_keys(call.module.config):
        raise ModelError("its sparse attention does not say how many keys it selects")
    if not isinstance(call.rule, MaskRule):
        raise ModelError("its attention has a mask of its own making, or is not causal")
    if unknown := {name for name, value in call.options.items() if torch.is_tensor(value)} - _KNOWN_TENSORS:
        raise ModelError(f"its attention takes {min(unknown)}, which is not supported")


def _check_selection(call: AttentionCall, rows: int) -> None:
    """The mask that a model makes of its indexer's choice is replaced by a causal one, so it must be one."""
    if torch.is_tensor(call.mask):
        is_visible = call.mask if call.mask.dtype == torch.bool else call.mask == 0
        if (is_visible != torch.ones(rows, rows, dtype=torch.bool).tril()).any():
            raise ModelError("its sparse attention differs from dense attention even in a short context")


def _check_causal(rule: MaskRule, rows: int, length: int) -> None:
    if rule.mask(range(rows), range(rows), _CPU).triu(1).any():
        raise ModelError("its attention is bidirectional, so earlier tokens cannot be cached")
    last, earlier = range(length - 1, length), range(max(length - (rule.window or length), 0))
    if rule.mask(last, last, _CPU).logical_not().any() or rule.mask(last, earlier[-rows:], _CPU).any():
        raise ModelError("its attention mask is not that of its window")


def _is_close(expected: Tensor, found: Tensor) -> bool:
    return bool((expected - found).abs().max() <= _TOLERANCE * expected.abs().max())


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _unused_modules(model: Any, called: set[nn.Module]) -> Iterator[str]:
    """Only those outside the decoder, since a few tokens do not reach all of its experts."""
    decoder = model.get_decoder()
    for prefix, parent in model.named_modules():
        if parent is not decoder and decoder in parent.modules():
            for name, child in parent.named_children():
                if called.isdisjoint(child.modules()):
                    yield f"{prefix}.{name}".lstrip(".")
