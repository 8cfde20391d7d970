"""Perplexity and speed of pretrained GPT-2 under a window pattern and under block pruning.

Needs the `transformers` extra, and downloads the model on the first run.
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import brickwork as bw

# A model that was trained on whole contexts leans on its first tokens, so the window keeps them.
FIRST_TOKENS = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="by default the language reference that comes with Python")
    parser.add_argument("--device", default="cuda" if bw.info()["cuda"]["available"] else "cpu")
    parser.add_argument("--tokens", type=int, default=1024, help="in each sequence")
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--densities", type=float, nargs="*", default=[0.9, 0.5], help="of the pruned MLPs")
    parser.add_argument("--block-size", type=int, default=32)
    return parser.parse_args()


def read_sequences(arguments: argparse.Namespace) -> Tensor:
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    wanted = arguments.sequences * arguments.tokens
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, truncation=True, max_length=wanted).input_ids
    if len(ids) < wanted:
        raise SystemExit(f"the text has {len(ids)} tokens, expected at least {wanted}")
    return torch.tensor(ids, device=arguments.device).view(arguments.sequences, 1, arguments.tokens)


@torch.inference_mode()
def evaluate(model: Any, sequences: Tensor) -> tuple[float, float]:
    """The perplexity, and the tokens a second at the median time of a sequence."""
    losses, seconds = [], []
    for ids in sequences:
        start = time.perf_counter()
        losses.append(model(ids, labels=ids, use_cache=False).loss.item())
        seconds.append(time.perf_counter() - start)
    return math.exp(statistics.mean(losses)), sequences.shape[-1] / statistics.median(seconds)


def main() -> None:
    arguments = parse_arguments()
    tokens, block_size, device = arguments.tokens, arguments.block_size, arguments.device
    sequences = read_sequences(arguments)
    dtype = torch.float32 if device == "cpu" else torch.float16
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    model.to(device)
    speeds = []

    def report(label: str, variant: Any) -> None:
        perplexity, speed = evaluate(variant, sequences)
        speeds.append(speed)
        print(f"{label:<40}{perplexity:>12.2f}{speed:>10.0f}{speed / speeds[0]:>9.2f}x", flush=True)

    print(f"{'':<40}{'perplexity':>12}{'tokens/s':>10}{'speed-up':>10}")
    report("stock", model)

    model.set_attn_implementation(bw.huggingface.register_attention(block_size=block_size))
    report("causal", model)

    window = bw.patterns.window(tokens, block_size, arguments.window, device=device)
    window |= bw.patterns.global_tokens(tokens, block_size, FIRST_TOKENS, device=device)
    model.set_attn_implementation(bw.huggingface.register_attention(window, name="brickwork-window"))
    report(f"window of {arguments.window} and the first {FIRST_TOKENS} tokens", model)

    model.set_attn_implementation("brickwork")
    for density in arguments.densities:
        pruned = copy.deepcopy(model)
        bw.nn.prune_model(pruned, block_size, density=density, where=lambda name: ".mlp." in name)
        report(f"MLPs at {density:.0%}, not trained again", pruned)


if __name__ == "__main__":
    main()
