"""A mixture of experts in torch, for the back ends that run operations eagerly."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forkwright.kernels.layer_weights import Routing


def mix(
    routing: Routing, experts: Sequence[Callable[[Tensor], Tensor]], rows: Tensor, scores: Tensor
) -> Tensor:
    """Sum each row's chosen experts by router weight. Counting each expert's rows waits for the device."""
    weights, choices = _route(routing, scores.float())
    counts = choices.flatten().bincount(minlength=len(experts)).tolist()
    order = choices.flatten().argsort(stable=True)
    inputs = torch.split(rows[order // routing.chosen], counts)
    outputs = [expert(own) for expert, own in zip(experts, inputs, strict=True) if len(own)]
    if not outputs:
        return rows
    unsorted = torch.cat(outputs)[order.argsort()].view(len(rows), routing.chosen, -1)
    return torch.bmm(weights[:, None].to(rows.dtype), unsorted)[:, 0]


def _route(routing: Routing, scores: Tensor) -> tuple[Tensor, Tensor]:
    weights = scores.sigmoid() if routing.is_sigmoid else scores.softmax(-1)
    choices = (weights if routing.bias is None else weights + routing.bias).topk(routing.chosen).indices
    weights = weights.gather(1, choices)
    if routing.normalizes:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    return weights if routing.scales is None else weights * routing.scales[choices], choices
