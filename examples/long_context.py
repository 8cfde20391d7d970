"""Trains on one long sequence whose tokens are sharded across processes, with sparse layers under DDP.

torchrun --standalone --nproc-per-node 2 examples/long_context.py
"""

import argparse
import functools
import os
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import brickwork as bw

VOCABULARY, WIDTH, HEADS, BLOCK_SIZE, WINDOW = 256, 128, 2, 32, 128

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def sparse_linear(inputs: int, outputs: int) -> bw.nn.SparseLinear:
    return bw.nn.SparseLinear(bw.Layout.random((outputs, inputs), BLOCK_SIZE, 0.5))


class Model(nn.Module):
    """One Transformer layer over bytes. All but the attention treats each token alone."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), sparse_linear(WIDTH, 4 * WIDTH), nn.GELU(), sparse_linear(4 * WIDTH, WIDTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        x = self.embedding(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + attend(q, k, v).transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))


def summed_loss(model: nn.Module, text: Tensor, part: slice, attend: Attend) -> Tensor:
    return F.cross_entropy(model(text[None, :-1][:, part], attend)[0], text[1:][part], reduction="sum")


def mean_over_ranks(loss: Tensor, tokens: int) -> float:
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / tokens


def train(device: torch.device, tokens: int, steps: int) -> None:
    prose = "".join(topics.values()).encode()
    text = torch.tensor(list(prose * (tokens // len(prose) + 1))[: tokens + 1], device=device)
    pattern = bw.patterns.window(tokens, BLOCK_SIZE, WINDOW, device=device)
    attend = bw.distributed.ShardedAttention(pattern, causal=True)
    print(f"rank {dist.get_rank()} holds tokens {attend.tokens.start} to {attend.tokens.stop - 1}\n", end="")

    model = Model().to(device)
    # Each rank drew its own layouts, and DDP copies only parameters.
    bw.distributed.broadcast_layouts(model)
    replicated = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, steps + 1):
        loss = summed_loss(replicated, text, attend.tokens, attend)
        # DDP averages over the ranks, and the shards may differ in length.
        (loss * dist.get_world_size() / tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = mean_over_ranks(loss, tokens)
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:3}: loss {mean:.3f}")

    with torch.no_grad():
        sharded = mean_over_ranks(summed_loss(model, text, attend.tokens, attend), tokens)
        if dist.get_rank() == 0:
            whole = functools.partial(bw.attention, pattern=pattern, causal=True)
            alone = summed_loss(model, text, slice(None), whole).item() / tokens
            print(f"final loss: sharded {sharded:.5f}, in one process {alone:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="by default cuda, given a GPU for each process"
    )
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    has_gpus = bw.info()["cuda"]["available"] and torch.cuda.device_count() >= int(
        os.environ["LOCAL_WORLD_SIZE"]
    )
    device = torch.device("cpu")
    if arguments.device == "cuda" or (arguments.device is None and has_gpus):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(device, arguments.tokens, arguments.steps)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
