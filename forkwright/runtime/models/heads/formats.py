"""Reads the published formats of draft heads, and our own."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from forkwright.hub.files import find_file
from forkwright.kernels.quantization import Weight
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.architecture import FINAL, Architecture, read_architecture
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.decoder import find_text_model
from forkwright.runtime.models.heads import FORMAT, MTP, VERSION
from forkwright.runtime.models.heads.networks import (
    Eagle3,
    EagleNorms,
    Loader,
    Medusa,
    MultiTokenPredictor,
    Network,
)
from forkwright.runtime.models.layers.attention import AttentionSpec
from forkwright.runtime.models.weights import Stored, Weights, index_safetensors

ROOT = "head"
"""Every tensor of a `Head` is named under this."""

_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", "model.safetensors", "pytorch_model.bin")
_LAYER_FIELDS = (
    *(
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "vocab_size",
    ),
    *("rms_norm_eps", "hidden_act", "attention_bias", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


class Stage(NamedTuple):
    network: Callable[[Loader], Network]
    lm_head: Callable[[], Weight]


@dataclass(frozen=True)
class Head:
    architecture: Architecture
    """Of its own layer, if it has one."""
    target_layers: tuple[int, ...]
    tensors: dict[str, Stored]
    stages: list[Stage]
    """A recurrent head has one. Medusa has one for each token of a draft."""
    own_level: int | None = None
    """For a recurrent head, the level of a row's features in which its own state comes back."""

    def tokens(self) -> torch.Tensor | None:
        """The model's token for each of the head's logits, if it has fewer. `d2t` holds their differences."""
        offsets = self.tensors[f"{ROOT}.d2t"].read() if f"{ROOT}.d2t" in self.tensors else None
        return offsets + torch.arange(len(offsets)) if isinstance(offsets, torch.Tensor) else None


class TargetTables:
    """The model's embeddings and LM head, which most heads use as their own."""

    def __init__(self, target: Checkpoint) -> None:
        self.architecture = architecture = target.architecture
        self.tensors = target.index(target.weight_files())
        root, head = find_text_model(architecture, Weights(self.tensors, tqdm(disable=True)))
        self.embeddings = self.tensors[f"{root}.{architecture.family.embeddings}.weight"].read
        self.lm_head = (
            self.tensors[f"{head}.weight"].read if f"{head}.weight" in self.tensors else self.embeddings
        )


def read_head(name: str, config: Mapping[str, Any], target: Checkpoint) -> Head:
    tables = TargetTables(target)
    if name == MTP:
        return _shipped(tables)
    if config.get("format") == FORMAT:
        return _trained(config, _tensors(name), tables)
    if "medusa_num_heads" in config:
        return _medusa(config, _tensors(name), tables)
    if config.get("speculators_model_type", "eagle3") != "eagle3":
        raise ModelError(
            f"it is of the type {config['speculators_model_type']!r:.40}, and only eagle3 is read"
        )
    return _eagle_3(config, _tensors(name), tables)


def _shipped(tables: TargetTables) -> Head:
    """Its layer is like the model's last attention layer, so its tensors take that one's number."""
    model = tables.architecture
    last = max(
        (block.layer for block in model.blocks if isinstance(block.sublayer, AttentionSpec)), default=0
    )
    own = {name.removeprefix("model."): each for name, each in tables.tensors.items()}
    if "mtp.pre_fc_norm_hidden.weight" not in own:
        raise ModelError("the model's checkpoint has no multi-token head like Qwen3.5's")
    tensors = _renamed(own, {"mtp.layers.0.": f"layers.{last}.", "mtp.": ""}, keeps_others=False)
    architecture = model.with_blocks(block for block in model.blocks if block.layer == last)
    network = partial(_with_embeddings, MultiTokenPredictor, architecture, tables.embeddings)
    return Head(architecture, (FINAL,), tensors, [Stage(network, tables.lm_head)], own_level=0)


def _trained(config: Mapping[str, Any], own: dict[str, Stored], tables: TargetTables) -> Head:
    if config.get("version") != VERSION:
        raise ModelError(f"it has version {config.get('version')!r:.20}, but this Forkwright reads {VERSION}")
    layer = config["layer"]
    architecture = _layer(
        layer, tables.architecture, model_type="mistral", sliding_window=layer["sliding_window"]
    )
    network = partial(_with_embeddings, MultiTokenPredictor, architecture, tables.embeddings)
    return Head(
        architecture, (FINAL,), _renamed(own, {}), [Stage(network, own["lm_head.weight"].read)], own_level=0
    )


def _eagle_3(config: Mapping[str, Any], own: dict[str, Stored], tables: TargetTables) -> Head:
    """As SafeAILab and SpecForge write it, or as `speculators` does, with the layer's config nested."""
    layer = config.get("transformer_layer_config", config)
    tensors = _renamed(own, {"midlayer.": "layers.0."})
    if any(name.startswith(f"{ROOT}.layers.1.") for name in tensors):
        raise ModelError("it has several layers, and only heads of one are read")
    has_query_norm = f"{ROOT}.layers.0.self_attn.q_norm.weight" in tensors
    architecture = _layer(layer, tables.architecture, model_type="qwen3" if has_query_norm else "llama")
    layers = _eagle_layers(config, tables.architecture.layer_count)
    embeddings = own["embed_tokens.weight"].read if "embed_tokens.weight" in own else tables.embeddings
    flags = {"norm_before_residual": layer is not config, **config, **(config.get("eagle_config") or {})}
    norms = EagleNorms(*(bool(flags.get(name)) for name in EagleNorms._fields))
    network = partial(
        _with_embeddings,
        partial(Eagle3, levels=len(layers), norms=norms),
        architecture,
        embeddings,
    )
    stage = Stage(network, own["lm_head.weight"].read if "lm_head.weight" in own else tables.lm_head)
    return Head(architecture, layers, tensors, [stage], own_level=len(layers))


def _eagle_layers(config: Mapping[str, Any], layer_count: int) -> tuple[int, ...]:
    """`speculators` names layers by their inputs, and SpecForge's `eagle_config` by their outputs."""
    key = "eagle_aux_hidden_state_layer_ids"
    by_outputs = [layer + 1 for layer in (config.get("eagle_config") or {}).get(key) or ()]
    layers = tuple(config.get(key) or by_outputs or (2, layer_count // 2, layer_count - 3))
    if not all(0 <= layer < layer_count for layer in layers):
        raise ModelError(f"it reads the layers {list(layers)}, but the model has {layer_count}")
    return layers


def _medusa(config: Mapping[str, Any], own: dict[str, Stored], tables: TargetTables) -> Head:
    """The heads are counted in the file, since published configs understate them."""
    tensors, layers = _renamed(own, {"medusa_head.": ""}), config.get("medusa_num_layers", 1)
    size, stages = tables.architecture.hidden_size, []
    for number in takewhile(lambda number: f"{ROOT}.{number}.0.linear.weight" in tensors, count()):
        lm_head = tensors.get(f"{ROOT}.{number}.{layers}.weight")
        network = partial(Medusa, number=number, layers=layers, size=size)
        stages.append(Stage(network, lm_head.read if lm_head else tables.lm_head))
    if not stages:
        raise ModelError("it has no tensor '0.0.linear.weight'")
    return Head(replace(tables.architecture, blocks=()), (FINAL,), tensors, stages)


def _layer(config: Mapping[str, Any], model: Architecture, **fields: Any) -> Architecture:
    fields |= {name: config[name] for name in _LAYER_FIELDS if name in config}
    layer = read_architecture(fields | {"num_hidden_layers": 1})
    if (layer.hidden_size, layer.vocabulary_size) != (model.hidden_size, model.vocabulary_size):
        raise ModelError(
            f"it is for a model of width {layer.hidden_size} with {layer.vocabulary_size} tokens, "
            f"not {model.hidden_size} and {model.vocabulary_size}"
        )
    return layer


def _with_embeddings(
    network: Callable[..., Network],
    architecture: Architecture,
    embeddings: Callable[[], Weight],
    loader: Loader,
) -> Network:
    return network(architecture, loader, embeddings())


def _renamed(
    tensors: Mapping[str, Stored], prefixes: Mapping[str, str], keeps_others: bool = True
) -> dict[str, Stored]:
    renamed = {}
    for name, tensor in tensors.items():
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        if old or keeps_others:
            renamed[f"{ROOT}.{prefixes.get(old, '')}{name.removeprefix(old)}"] = tensor
    return renamed


def _tensors(name: str) -> dict[str, Stored]:
    """The first heads were published as pickles. `weights_only` runs none of their code."""
    path = next(filter(None, (find_file(name, file) for file in _FILES)), None)
    if path is None:
        raise ModelError(f"it has none of the files {', '.join(_FILES)}")
    if path.suffix == ".safetensors":
        return index_safetensors([path])
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {key: Stored(tensor.detach, tensor.nbytes) for key, tensor in tensors.items()}
    except (OSError, EOFError, RuntimeError, AttributeError, pickle.UnpicklingError) as error:
        raise ModelError(f"{path} is damaged, or holds more than tensors: {error!s:.100}") from None
