"""Trains a byte-level Transformer with sparse attention and pruned MLPs, beside its dense twin."""

import argparse
import copy
import itertools
import os
import statistics
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import brickwork as bw

VOCABULARY = 256


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    batch: int
    tokens: int
    window: int
    global_tokens: int
    block_size: int
    learning_rate: float
    steps: int
    mlp_density: float = 0.25


CONFIGS = {
    "cpu": Config(
        layers=2,
        width=128,
        heads=4,
        batch=2,
        tokens=1024,
        window=96,
        global_tokens=16,
        block_size=32,
        learning_rate=6e-3,
        steps=200,
    ),
    "cuda": Config(
        layers=4,
        width=1024,
        heads=8,
        batch=2,
        tokens=8192,
        window=1024,
        global_tokens=128,
        block_size=64,
        learning_rate=1e-3,
        steps=300,
    ),
}


class PatternAttention(nn.Module):
    """Computes only the scores in the pattern's blocks, and stores none."""

    def __init__(self, pattern: bw.Pattern) -> None:
        super().__init__()
        self.pattern = pattern

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return bw.attention(q, k, v, self.pattern)


class Layer(nn.Module):
    def __init__(self, config: Config, pattern: bw.Pattern) -> None:
        super().__init__()
        width = config.width

        def pruned(inputs: int, outputs: int) -> nn.Module:
            return bw.nn.SparseLinear.from_dense(
                nn.Linear(inputs, outputs), config.block_size, density=config.mlp_density
            )

        self.heads = config.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attend: nn.Module = PatternAttention(pattern)
        self.up, self.down = pruned(width, 4 * width), pruned(4 * width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding."""
    return x * cos.to(x.dtype) + x.roll(x.shape[-1] // 2, -1) * sin.to(x.dtype)


class Transformer(nn.Module):
    def __init__(self, config: Config, pattern: bw.Pattern) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, config.width)
        self.layers = nn.ModuleList(Layer(config, pattern) for _ in range(config.layers))
        self.predict = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, VOCABULARY))
        angles = torch.arange(config.tokens)[:, None] * torch.logspace(
            0, -4, config.width // config.heads // 2
        )
        self.cos = nn.Buffer(angles.cos().repeat(1, 2))
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], -1))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each next byte of `text`, `[batch, tokens + 1]`, in nats."""
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            x = self.embed(text[:, :-1])
            for layer in self.layers:
                x = layer(x, self.cos, self.sin)
            return F.cross_entropy(self.predict(x).flatten(0, 1), text[:, 1:].flatten())


class MaskedAttention(nn.Module):
    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.mask = mask

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, self.mask)


class MaskedLinear(nn.Module):
    def __init__(self, sparse: bw.nn.SparseLinear) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(sparse.weight.to_dense().detach()), sparse.bias
        self.mask = self.weight != 0

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.mask, self.bias)


def dense_twin(model: Transformer, pattern: bw.Pattern) -> Transformer:
    """The same function in plain PyTorch, with masks on dense products."""
    twin, mask = copy.deepcopy(model), pattern.to_mask()
    for layer in twin.layers:
        layer.attend = MaskedAttention(mask)
        for name, child in list(layer.named_children()):
            if isinstance(child, bw.nn.SparseLinear):
                setattr(layer, name, MaskedLinear(child))
    return twin


class Trainer:
    def __init__(self, model: Transformer, config: Config) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, (0.9, 0.95), fused=True)

    def step(self, text: Tensor) -> float:
        """Returns the loss before the update, once the device has finished."""
        loss = self.model(text)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.detach())


def read_text(path: Path | None) -> Tensor:
    paths = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(file.read_bytes() for file in paths))
    return torch.frombuffer(text, dtype=torch.uint8) if text else torch.empty(0, dtype=torch.uint8)


def sample(text: Tensor, config: Config) -> Tensor:
    starts = torch.randint(len(text) - config.tokens, (config.batch, 1), device=text.device)
    return text[starts + torch.arange(config.tokens + 1, device=text.device)].long()


def train(trainer: Trainer, text: Tensor, config: Config, steps: int) -> None:
    warm_up = max(steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        trainer.optimizer, lambda step: min((step + 1) / warm_up, 1 - 0.9 * step / steps)
    )
    losses = []
    with trange(steps, unit="step", mininterval=0.5) as progress:
        for step in progress:
            losses.append(trainer.step(sample(text, config)))
            schedule.step()
            recent = statistics.mean(losses[-10:])
            progress.set_postfix(loss=f"{recent:.3f}", refresh=False)
            if step == 0 or (step + 1) % max(steps // 5, 1) == 0:
                progress.write(f"step {step + 1:4}: loss {recent:.3f}")


def peak_bytes(step: Callable[[], float], device: torch.device) -> int:
    """The most memory that `step` holds at once, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # Keeps the profiler's log out of the table.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def report(name: str, trainer: Trainer, text: Tensor) -> None:
    loss = trainer.step(text)
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        trainer.step(text)
        seconds.append(time.perf_counter() - start)
    # AdamW keeps two averages beside each parameter.
    state = 3 * sum(parameter.nbytes for parameter in trainer.model.parameters())
    memory = state + peak_bytes(lambda: trainer.step(text), text.device)
    print(f"{name:12}{loss:8.3f}{statistics.median(seconds) * 1e3:12.1f}{memory / 2**20:20.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="by default the sources of Python's own library"
    )
    parser.add_argument("--steps", type=int, help="by default 200 on a CPU and 300 on a GPU")
    parser.add_argument("--device", choices=list(CONFIGS), help="by default the GPU, if there is one")
    arguments = parser.parse_args()
    device = torch.device(arguments.device or ("cuda" if bw.info()["cuda"]["active"] else "cpu"))
    if arguments.device is None and device.type == "cpu" and torch.cuda.is_available():
        print("This build of brickwork cannot use the GPU: rebuild it with nvcc on the PATH.")
    config = CONFIGS[device.type]
    steps = config.steps if arguments.steps is None else arguments.steps
    if steps < 1:
        parser.error(f"--steps is {steps}, expected at least 1")
    try:
        text = read_text(arguments.text).to(device)
    except OSError as error:
        parser.error(str(error))
    if len(text) <= config.tokens:
        parser.error(f"the text has {len(text)} bytes, expected more than {config.tokens}")

    torch.manual_seed(0)
    sizes = (config.tokens, config.block_size)
    near = bw.patterns.window(*sizes, config.window) | bw.patterns.global_tokens(*sizes, config.global_tokens)
    pattern = (bw.patterns.causal(*sizes) & near).to(device)
    trainer = Trainer(Transformer(config, pattern).to(device), config)
    print(f"Attention: {pattern.layout}\n{config}")
    print(
        f"Training on {len(text):,} bytes, on {device} with the {bw.info()[device.type]['active']} kernels",
        flush=True,
    )
    train(trainer, text, config, steps)

    twin, batch = Trainer(dense_twin(trainer.model, pattern), config), sample(text, config)
    print(f"\n{'':12}{'loss':>8}{'step, ms':>12}{'peak memory, MiB':>20}")
    report("brickwork", trainer, batch)
    report("dense twin", twin, batch)


if __name__ == "__main__":
    main()
