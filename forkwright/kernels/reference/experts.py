"""A mixture of experts in plain torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forkwright.kernels.layer_weights import Routing


def mix(
    routing: Routing, experts: Sequence[Callable[[Tensor], Tensor]], rows: Tensor, scores: Tensor
) -> Tensor:
    """Sum each row's chosen experts by router weight."""
    weights, choices = routing.choose(scores.float())
    counts = choices.flatten().bincount(minlength=len(experts)).tolist()
    order = choices.flatten().argsort(stable=True)
    inputs = torch.split(rows[order // routing.chosen], counts)
    outputs = [expert(own) for expert, own in zip(experts, inputs, strict=True) if len(own)]
    if not outputs:
        return rows
    unsorted = torch.cat(outputs)[order.argsort()].view(len(rows), routing.chosen, -1)
    return torch.bmm(weights[:, None].to(rows.dtype), unsorted)[:, 0]
