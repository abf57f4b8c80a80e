"""Builds the proposers that the option `draft` names."""

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import InputError
from forkwright.runtime.models import Checkpoint, default_step_tokens
from forkwright.runtime.models.heads import head_config
from forkwright.runtime.options import RuntimeOptions
from forkwright.runtime.speculation.draft import MAX_DRAFTING_JOBS
from forkwright.runtime.speculation.draft_model import ModelProposer
from forkwright.runtime.speculation.ngram import NgramProposer
from forkwright.runtime.speculation.proposer import Proposer
from forkwright.runtime.speculation.speculator import Speculator

STEP_OVERHEAD_SHARE = 0.025
"""A device's default step has so many rows that reading the weights is about this share of its time."""


def load_speculator(
    target: Checkpoint, options: RuntimeOptions, vocabulary: Vocabulary
) -> tuple[Speculator | None, Checkpoint]:
    """The speculator, and the model as it must be loaded for that."""
    draft = str(options.draft or "none")
    if draft == "none":
        return None, target
    proposers: list[Proposer] = [NgramProposer(is_alone=draft == "ngram")]
    if draft != "ngram":
        proposer, target = _load_proposer(draft, target, options, vocabulary)
        proposers.append(proposer)
    return Speculator(STEP_OVERHEAD_SHARE * default_step_tokens(options), proposers), target


def _load_proposer(
    name: str, target: Checkpoint, options: RuntimeOptions, vocabulary: Vocabulary
) -> tuple[Proposer, Checkpoint]:
    if (config := head_config(name)) is None:
        return ModelProposer(name, target, vocabulary, options.for_runner()), target
    if options.ranks > 1:
        raise InputError("A draft head needs a model that is not split between ranks")
    # These import torch.
    from forkwright.runtime.models.heads.runner import HeadRunner
    from forkwright.runtime.speculation.head import HeadProposer

    runner = HeadRunner(name, config, target, options.for_runner(), MAX_DRAFTING_JOBS)
    cost = runner.parameters / target.summary.active_parameters
    return HeadProposer(runner, MAX_DRAFTING_JOBS, cost), target.exporting(runner.target_layers)
