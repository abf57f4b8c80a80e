"""The decoder of one rank, with the broadcasts that pass hidden states between pipeline stages."""

from typing import Any, cast

from forkwright.kernels.interface import Kernels
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.decoder import Decoder
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.kernels import Collective, ShardedKernels
from forkwright.runtime.parallel.weights import ShardedWeights


class ShardedDecoder(Decoder[Any, Any, Any]):
    """The first stage's first rank embeds the tokens. On the others, `embed` gives rows to fill."""

    def __init__(self, architecture: Architecture, weights: ShardedWeights, kernels: ShardedKernels) -> None:
        super().__init__(architecture, cast(Weights, weights), cast("Kernels[Any, Any, Any]", kernels))
        self.before_layers: list[Collective] = []
        """The broadcasts of this stage's input."""
        self.after_layers: list[Collective] = []
        """The broadcast that sends this stage's output, if this rank is its source."""
        self._run_collective = kernels.run_collective

    def hidden_states(self) -> Any:
        hidden = self.embed()
        for broadcast in self.before_layers:
            self._run_collective(broadcast, hidden)
        # Only rank 0 knows the logit rows, and every rank must bring the same rows to a collective.
        hidden = self.layers(hidden, keep_all_rows=True)
        for broadcast in self.after_layers:
            self._run_collective(broadcast, hidden)
        return self._kernels.keep_logit_rows(hidden)
