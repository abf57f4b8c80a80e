"""A model at its full size with random weights that take no memory, and next to no time to multiply."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from forkwright.runtime.models.general.packing import IMPLEMENTATIONS

_RANK = 8


def build_stand_in(model_class: Any, config: Any) -> Any:
    """Every weight is a view of one short vector, with a stride of 1 in each dimension."""
    with torch.device("meta"):
        model = model_class._from_config(deepcopy(config), dtype=torch.float32, **IMPLEMENTATIONS)
    _compute_buffers(model)
    parameters = list(model.named_parameters(remove_duplicate=False))
    length = len(parameters) + max(sum(parameter.shape) for _, parameter in parameters)
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
    views: dict[Tensor, nn.Parameter] = {}  # Tied weights stay tied.
    for offset, (name, parameter) in enumerate(parameters):
        view = noise.as_strided(parameter.shape, (1,) * parameter.ndim, offset)
        _replace(model, name, views.setdefault(parameter, nn.Parameter(view, requires_grad=False)))
    return model.eval()


def _compute_buffers(model: Any) -> None:
    """Such as RoPE's frequencies. As in `from_pretrained`, the model's initializer fills them in."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _replace(model, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def _replace(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


class LowRankProducts(TorchFunctionMode):
    """Within it, a stand-in's matrices act as matrices of low rank."""

    def __init__(self) -> None:
        super().__init__()
        self.multiplications = 0
        """How many the whole matrices would have taken."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and len(args) > 1 and _is_stand_in(args[1]):
            return self._product(args[0], args[1].mT)
        if function is torch.addmm and _is_stand_in(args[2]):
            return self._product(args[1], args[2])
        if function in (torch.bmm, torch.matmul, Tensor.matmul) and _is_stand_in(args[1]):
            return self._product(args[0], args[1])
        return function(*args, **kwargs or {})

    def _product(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """In float64, so that a row's result does not depend on how many rows there are."""
        inputs, outputs = matrix.shape[-2:]
        self.multiplications += rows.numel() * outputs
        rank = min(_RANK, inputs)
        folded = torch.unflatten(functional.pad(rows, (0, -inputs % rank)), -1, (-1, rank)).sum(-2)
        first_rows = matrix[(0,) * (matrix.ndim - 2)][:rank].double()
        return torch.matmul(folded.double() * inputs**-0.5, first_rows).to(rows.dtype)


def _is_stand_in(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and set(tensor.stride()) == {1} and min(tensor.shape[-2:]) > 1
