"""Train a draft head for a model, on text that the model writes itself. It needs no data set.

    python scripts/train_head.py MODEL FOLDER [--tokens 400000] [--epochs 4] [--prompts FILE]

Then give the folder as `draft`. docs/speculation.md describes the method.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm
from transformers import AutoTokenizer, MistralConfig
from transformers.models.mistral.modeling_mistral import (
    MistralDecoderLayer,
    MistralRMSNorm,
    MistralRotaryEmbedding,
)

from forkwright.kernels.quantization import dense
from forkwright.protocol.step import LogitsRequest, SamplerOutput, TokenSamplingParams
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.engine.step import Step
from forkwright.runtime.models import Checkpoint, load_runner, step_tokens
from forkwright.runtime.models.architecture import FINAL
from forkwright.runtime.models.devices import device_name
from forkwright.runtime.models.heads import FORMAT, VERSION
from forkwright.runtime.models.heads.formats import TargetTables
from forkwright.runtime.options import RunnerOptions
from forkwright.runtime.text.processor import TextProcessor

BATCH = 128
PROMPT_TOKENS, REPLY_TOKENS = 40, 120
TEMPERATURE = 0.6
WINDOW = 128
"""The length of a training sequence, and so of the head's sliding window."""
SEQUENCES_PER_UPDATE = 8
HEAD_SIZE = 64


class Writing:
    """A job that continues its tokens, and keeps the model's final state at each computed position."""

    may_run_ahead = False

    def __init__(self, tokens: list[int], limit: int, temperature: float, endings: set[int]) -> None:
        self.sequence = Sequence(list(tokens), len(tokens) - 1)
        self.states: dict[int, Tensor] = {}
        self.finished = False
        self._limit, self._temperature, self._endings = len(tokens) + limit, temperature, endings

    def wanted(self, start: int, stop: int) -> list[int]:
        return list(range(max(start, self.sequence.wanted_from), stop))

    def logits_request(self, position: int) -> LogitsRequest:
        return LogitsRequest(TokenSamplingParams(random.getrandbits(64), self._temperature, min_p=0.01))

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        for output in outputs.values():
            self.sequence.tokens.append(output.token)
            self.sequence.wanted_from += 1
            self.finished = output.token in self._endings or len(self.sequence.tokens) == self._limit


class Writer:
    """Has the model write users' messages, unless some are given, and then its replies to them."""

    def __init__(self, model: Checkpoint, options: RunnerOptions) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model.name)
        self._endings = set(TextProcessor.load(model.name, model.vocabulary_size).vocabulary.end_tokens)
        self._runner = load_runner(model.exporting((FINAL,)), options)
        self._engine = Engine(self._runner, step_tokens(options), drafter=self)

    def pays_for(self, jobs: int) -> bool:
        return True

    def prepare(self, jobs: object, last_step: Step | None) -> None:
        for entry in last_step.entries.values() if last_step else ():
            rows = range(entry.first_row, entry.first_row + len(entry.chunk.tokens))
            states = torch.from_numpy(self._runner.exported(rows)).bfloat16()
            entry.job.states.update(enumerate(states, entry.chunk.start))

    def write(self, count: int, prompts: list[str]) -> dict[str, Tensor]:
        """About `count` pairs of a final state and the token that followed it."""
        tokens, states = [], []
        with tqdm(desc="Writing", total=count, unit=" tokens") as progress:
            while len(tokens) < count:
                size = min(4 * BATCH, -(-(count - len(tokens)) // REPLY_TOKENS))
                questions = random.choices(prompts, k=size) if prompts else self._questions(size)
                for job in self._run([self._ids(each) for each in questions], REPLY_TOKENS, TEMPERATURE):
                    known = sorted(job.states)  # Cached positions have none, nor has the last step.
                    tokens += [job.sequence.tokens[position + 1] for position in known]
                    states += [job.states[position] for position in known]
                    progress.update(len(known))
        self._runner.close()
        return {"tokens": torch.tensor(tokens), "states": torch.stack(states)}

    def _questions(self, count: int) -> list[str]:
        opening = self._tokenizer.encode(self._prompt("\0").partition("\0")[0], add_special_tokens=False)
        jobs = self._run([opening or [min(self._endings)]] * count, PROMPT_TOKENS, 1.0)
        return [
            self._tokenizer.decode(job.sequence.tokens[len(opening) :], skip_special_tokens=True)
            for job in jobs
        ]

    def _prompt(self, question: str) -> str:
        if not self._tokenizer.chat_template:
            return question
        turns = [{"role": "user", "content": question}]
        return self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def _ids(self, question: str) -> list[int]:
        return self._tokenizer.encode(self._prompt(question) or " ", add_special_tokens=False)

    def _run(self, prompts: list[list[int]], limit: int, temperature: float) -> list[Writing]:
        jobs = [Writing(prompt, limit, temperature, self._endings) for prompt in prompts]
        for first in range(0, len(jobs), BATCH):
            self._engine.run_briefly(jobs[first : first + BATCH], 100 * limit)
        return jobs


class Head(nn.Module):
    """The torch form of `MultiTokenPredictor`. It starts by passing the model's state through."""

    def __init__(self, config: MistralConfig, states: Tensor) -> None:
        super().__init__()
        size = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            MistralRMSNorm(size, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.layers = nn.ModuleList([MistralDecoderLayer(config, 0)])
        self.rotary = MistralRotaryEmbedding(config)
        # A few of a state's dimensions are far larger than the rest, and would drown them.
        spread = states.float().square().mean(0).sqrt()
        self.pre_fc_norm_hidden.weight.data = spread.square().mean().sqrt() / spread
        self.norm.weight.data = spread / 2
        for output in (self.layers[0].self_attn.o_proj, self.layers[0].mlp.down_proj):
            nn.init.zeros_(output.weight)

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        hidden = self.fc(
            torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], -1)
        ).float()
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        return self.norm(self.layers[0](hidden, attention_mask=None, position_embeddings=angles))


def train(head: Head, data: dict[str, Tensor], embeddings: Tensor, lm_head: Tensor, epochs: int) -> None:
    """The head learns the model's next state, and the distribution that the LM head makes of it."""
    tokens, states, device = data["tokens"], data["states"], lm_head.device
    updates = max(epochs * len(tokens) // (WINDOW * SEQUENCES_PER_UPDATE), 4)
    matrices = [each for each in head.parameters() if each.dim() == 2]
    optimizer = torch.optim.AdamW(
        [
            {"params": matrices},
            {"params": [each for each in head.parameters() if each.dim() == 1], "weight_decay": 0},
        ],
        weight_decay=0.2,
        betas=(0.9, 0.95),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, updates, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    spread = states[:8192].float().std(0).to(device)
    for _ in (progress := tqdm(range(updates), "Training", mininterval=5)):
        rows = torch.randint(len(tokens) - WINDOW, (SEQUENCES_PER_UPDATE, 1)) + torch.arange(WINDOW)
        given, wanted = states[rows].to(device), states[rows + 1].to(device)
        with torch.autocast(device.type, torch.bfloat16):
            # Later tokens of a draft get the head's own states, which are noisy.
            found = head(embeddings[tokens[rows].to(device)], given + 0.2 * spread * torch.randn_like(given))
            logits, targets = (functional.linear(each, lm_head).flatten(0, 1) for each in (found, wanted))
        loss = functional.cross_entropy(logits, targets.softmax(-1)) + functional.smooth_l1_loss(
            found / spread, wanted / spread
        )
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(
            refresh=False,
            loss=loss.item(),
            agreed=(logits.argmax(1) == targets.argmax(1)).float().mean().item(),
        )


def layer_config(model: Checkpoint) -> dict[str, object]:
    size = model.architecture.hidden_size
    heads = max(size // HEAD_SIZE // 2, 1)
    return {
        "vocab_size": model.vocabulary_size,
        "hidden_size": size,
        "intermediate_size": 2 * size,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": HEAD_SIZE,
        "rms_norm_eps": 1e-6,
        "sliding_window": WINDOW,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="It also keeps the text, for later runs.")
    parser.add_argument("--tokens", type=int, default=400_000, help="How much text the model writes.")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=6144, help="How many tokens the head may propose.")
    parser.add_argument("--prompts", type=Path, help="Users' messages, one on each line.")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="To write the text faster.")
    given = parser.parse_args(arguments)
    random.seed(0)
    torch.manual_seed(0)
    model, options = (
        Checkpoint.open(given.model),
        RunnerOptions(quantize=given.quantize, kv_cache_tokens=32768),
    )
    given.folder.mkdir(parents=True, exist_ok=True)
    if not (text := given.folder / "text.safetensors").exists():
        prompts = (
            list(filter(str.strip, given.prompts.read_text("utf-8-sig").splitlines()))
            if given.prompts
            else []
        )
        save_file(Writer(model, options).write(max(given.tokens, 2 * WINDOW), prompts), text)
    data, tables, device = load_file(text), TargetTables(model), device_name(options)
    counts = data["tokens"].bincount(minlength=model.vocabulary_size)
    common = counts.argsort(descending=True, stable=True)[: given.vocabulary].sort().values
    lm_head = dense(tables.lm_head())[common].to(device, torch.bfloat16)
    layer = layer_config(model)
    head = Head(MistralConfig(**layer, attn_implementation="sdpa"), data["states"][:8192]).to(device)
    train(head, data, dense(tables.embeddings()).to(device, torch.bfloat16), lm_head, given.epochs)
    tensors = head.bfloat16().state_dict() | {
        "lm_head.weight": lm_head,
        "d2t": common - torch.arange(len(common)),
    }
    save_file(tensors, given.folder / "model.safetensors")
    config = {"format": FORMAT, "version": VERSION, "model": given.model, "layer": layer}
    (given.folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
