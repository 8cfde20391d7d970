"""Models of transformers with our attention and pruned layers, against the same models as they come."""

import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import brickwork as bw
from reference import element_mask

transformers = pytest.importorskip("transformers", reason="needs the transformers extra")

GPT2 = "openai-community/gpt2"
SMALL = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.2}
GROUPED = SMALL | {"intermediate_size": 96, "num_key_value_heads": 2}
CONFIGS = {
    "GPT-2": lambda: transformers.GPT2Config(**SMALL, scale_attn_by_inverse_layer_idx=True),
    "Llama": lambda: transformers.LlamaConfig(**GROUPED),
    "Mistral": lambda: transformers.MistralConfig(**GROUPED, sliding_window=20),
}
each_model = pytest.mark.parametrize("name", CONFIGS)
# A model's own float32 steps, such as Llama's norm, limit the agreement.
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def make_pair(config, device="cpu", pattern=None, kind=transformers.AutoModelForCausalLM):
    """One model twice: with our attention and with PyTorch's."""
    name = bw.huggingface.register_attention(pattern, block_size=16)
    ours = kind.from_config(copy.deepcopy(config), attn_implementation=name)
    stock = kind.from_config(config, attn_implementation="sdpa")
    ours.load_state_dict(stock.state_dict())
    return (model.to(device, torch.float64).eval() for model in (ours, stock))


def make_batch(padding, device="cpu", tokens=50):
    ids, mask = torch.randint(1, 99, (3, tokens)), torch.arange(tokens) < torch.tensor([[tokens], [31], [3]])
    mask = {"none": torch.ones_like(mask), "right": mask, "left": mask.flip(1)}[padding]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def logits_and_gradients(model, **inputs):
    logits = model(**inputs).logits
    return logits, torch.autograd.grad(logits.sin().mean(), list(model.parameters()))


def generate(model, batch, steps=6, **options):
    result = model.generate(
        **batch, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options
    )
    return result.sequences, torch.stack(result.logits, 1)


def sinks_and_window(device="cpu"):
    return bw.patterns.window(90, 16, 11, device=device) | bw.patterns.global_tokens(90, 16, 2, device=device)


@each_model
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_logits_and_gradients_are_the_stock_ones(device, name, padding):
    (ours, stock), batch = make_pair(CONFIGS[name](), device), make_batch(padding, device)
    torch.testing.assert_close(*(logits_and_gradients(model, **batch) for model in (ours, stock)), **CLOSE)


@each_model
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static", "disable_compile": True},
        {"num_beams": 2},
        {"prefill_chunk_size": 20},
    ],
    ids=["greedy", "static cache", "beams", "chunks"],
)
def test_generation_is_the_stock_one(device, name, options):
    (ours, stock), batch = make_pair(CONFIGS[name](), device), make_batch("left", device)
    torch.testing.assert_close(generate(ours, batch, **options), generate(stock, batch, **options), **CLOSE)


@pytest.mark.parametrize("kind", ["a pattern", "a layout for each head"])
@pytest.mark.parametrize("padding", ["none", "right"])
def test_a_pattern_acts_as_its_mask(device, kind, padding):
    if kind == "a pattern":
        pattern = sinks_and_window(device)
        mask = pattern.to_mask()
    else:
        grid = ((torch.rand(1, 4, 6, 6) < 0.4) | torch.eye(6, dtype=torch.bool)).to(device)
        pattern, mask = bw.Layout(grid, 16), element_mask(grid, 16, (96, 96))
    ours, stock = make_pair(CONFIGS["Llama"](), device, pattern)
    batch = make_batch(padding, device)
    is_token = batch["attention_mask"].bool()
    mask = mask[..., :50, :50].tril() & is_token[:, None, None]
    expected = stock(batch["input_ids"], attention_mask=mask).logits[is_token]
    torch.testing.assert_close(ours(**batch).logits[is_token], expected, **CLOSE)
    assert not torch.allclose(stock(**batch).logits[is_token], expected, atol=0.1)
    for given in (
        mask,
        torch.zeros_like(mask, dtype=torch.float64).masked_fill(~mask, torch.finfo(torch.float64).min),
    ):
        torch.testing.assert_close(
            ours(batch["input_ids"], attention_mask=given).logits[is_token], expected, **CLOSE
        )


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}])
def test_a_pattern_ignores_left_padding_and_holds_while_decoding(device, options):
    ours, _ = make_pair(CONFIGS["GPT-2"](), device, sinks_and_window())
    batch = make_batch("left", device)
    sequences, logits = generate(ours, batch, **options)
    for row, length in enumerate(batch["attention_mask"].sum(1).tolist()):
        alone = ours(sequences[row : row + 1, 50 - length : -1]).logits[0, -6:]
        torch.testing.assert_close(logits[row], alone.float(), **CLOSE)


def test_bfloat16_errs_about_as_much_as_stock(device):
    config = transformers.LlamaConfig(**GROUPED | {"head_dim": 64, "initializer_range": 0.05})
    (ours, stock), batch = make_pair(config, device), make_batch("right", device, tokens=200)
    exact = stock(**batch).logits
    our_error, stock_error = ((model.bfloat16()(**batch).logits - exact).norm() for model in (ours, stock))
    assert our_error < 1.5 * stock_error < 0.05 * exact.norm()


def test_generation_in_a_compiled_cuda_graph(gpu):
    """With a static cache on a GPU, transformers compiles the decoding step."""
    torch.compiler.reset()
    ours, _ = make_pair(CONFIGS["Llama"](), gpu, sinks_and_window(gpu))
    batch = make_batch("left", gpu)
    compiled = generate(ours.float(), batch, cache_implementation="static")
    torch.testing.assert_close(compiled, generate(ours, batch), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    (ours, stock), batch = make_pair(CONFIGS["Llama"]()), make_batch("right")
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    for model in (ours, stock):
        model.train()(**batch, use_cache=False).logits.sin().mean().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)), **CLOSE)


def test_packed_documents_stay_apart():
    ours, stock = make_pair(CONFIGS["Llama"]())
    inputs = {"input_ids": torch.randint(99, (1, 50)), "use_cache": False}
    inputs["position_ids"] = torch.cat([torch.arange(21), torch.arange(29)])[None]
    torch.testing.assert_close(*(logits_and_gradients(model, **inputs) for model in (ours, stock)), **CLOSE)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_an_encoder_and_a_decoder_with_a_position_bias(padding):
    config = transformers.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    ours, stock = make_pair(config, kind=transformers.AutoModelForSeq2SeqLM)
    batch = make_batch(padding) | {"decoder_input_ids": torch.randint(99, (3, 20))}
    torch.testing.assert_close(*(logits_and_gradients(model, **batch) for model in (ours, stock)), **CLOSE)


@pytest.mark.parametrize("causal", [False, True])
def test_a_layer_that_gets_no_mask(causal):
    attend = transformers.AttentionInterface()[bw.huggingface.register_attention()]
    q, k, v = torch.randn(3, 2, 2, 70, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)
    for first in (0, 69):
        out, _ = attend(torch.nn.Module(), q[:, :, first:], k, v, None, is_causal=causal)
        torch.testing.assert_close(out, expected[:, first:])


def test_a_model_that_computes_with_its_mask_gets_the_real_one():
    mask = transformers.AttentionMaskInterface()[bw.huggingface.register_attention()](2, 70, 70)
    assert torch.equal(mask[:, :, 5:], torch.ones(2, 1, 70, 70).tril().bool()[:, :, 5:])
    with pytest.raises(NotImplementedError, match="changes its mask in place"):
        mask.fill_(True)


def test_a_pruned_model_with_a_pattern_compiles_whole(compiler):
    config = CONFIGS["GPT-2"]()
    config.n_layer = 1
    ours, _ = make_pair(config, pattern=sinks_and_window())
    bw.nn.prune_model(ours, 16, density=0.5)
    batch = make_batch("left")
    with torch.no_grad():
        torch.testing.assert_close(compiler[0](ours)(**batch).logits, ours(**batch).logits)


@pytest.mark.parametrize(("name", "count"), [("GPT-2", 8), ("Llama", 14)])
def test_pruning_equals_zeroing_the_dropped_blocks(device, name, count, tmp_path):
    (ours, stock), batch = make_pair(CONFIGS[name](), device), make_batch("right", device)
    reloaded = copy.deepcopy(ours)
    layers = bw.nn.prune_model(ours, 16, density=0.5)
    assert len(layers) == count
    masks = {}
    for path, layer in layers.items():
        assert layer.layout.density == 0.5
        mask = element_mask(layer.layout.grid, 16, layer.layout.shape)
        masks[path] = mask.T if name == "GPT-2" else mask
        stock.get_submodule(path).weight.detach().mul_(masks[path])
    for model in (ours, stock):
        model(**batch, labels=batch["input_ids"]).loss.backward()
    torch.testing.assert_close(ours(**batch).logits, stock(**batch).logits, **CLOSE)
    for path, layer in layers.items():
        grad = bw.BlockTensor(layer.values.grad, layer.layout).to_dense()
        expected = stock.get_submodule(path).weight.grad * masks[path]
        torch.testing.assert_close(grad.T if name == "GPT-2" else grad, expected, **CLOSE)

    from safetensors.torch import load_model

    ours.save_pretrained(tmp_path)
    bw.nn.prune_model(reloaded, 16, density=0)
    load_model(reloaded, tmp_path / "model.safetensors")
    assert torch.equal(reloaded(**batch).logits, ours(**batch).logits)


def test_refusals(monkeypatch):
    ours, _ = make_pair(CONFIGS["Llama"](), pattern=sinks_and_window())
    with pytest.raises(ValueError, match="got 91 tokens, expected at most the 90 of the pattern"):
        ours(**make_batch("none", tokens=91))
    ours.config.add_cross_attention = True
    with pytest.raises(ValueError, match="the model has cross-attention"):
        ours(**make_batch("none"))
    with pytest.raises(NotImplementedError, match="soft-capped scores"):
        transformers.AttentionInterface()["brickwork"](ours, *torch.ones(3, 1, 1, 4, 8), None, softcap=30.0)
    with pytest.raises(ValueError, match=r"pattern has shape \(2, 32, 32\)"):
        bw.huggingface.register_attention(bw.Layout.full((2, 32, 32), 16))
    with pytest.raises(ValueError, match="block_size is 24"):
        bw.huggingface.register_attention(block_size=24)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="its 'transformers' extra"):
        bw.huggingface.register_attention()


@pytest.fixture(scope="module")
def pretrained():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(GPT2, "config.json")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error.__cause__!r}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    name = bw.huggingface.register_attention(bw.patterns.causal(1024, 16), name="brickwork-causal")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return tokenizer, load(GPT2, attn_implementation=name), load(GPT2, attn_implementation="sdpa")


PROMPTS = [
    "A wall is laid one brick at a time, and each course is checked with a level before the next one begins. "
    "The mason spreads the mortar, sets the brick and",
    "The capital of France is",
]


@pytest.mark.parametrize("side", ["left", "right", None])
def test_pretrained_gpt2_gives_the_stock_logits(pretrained, side):
    tokenizer, ours, stock = pretrained
    batch = tokenizer(PROMPTS if side else PROMPTS[:1], padding=True, padding_side=side, return_tensors="pt")
    with torch.inference_mode():
        # The logits are near -100, where float32 has steps of 8e-6.
        torch.testing.assert_close(ours(**batch).logits, stock(**batch).logits, rtol=0, atol=1e-3)


def test_pretrained_gpt2_generates_the_stock_text(pretrained):
    tokenizer, ours, stock = pretrained
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    torch.testing.assert_close(generate(ours, batch), generate(stock, batch), rtol=0, atol=1e-3)


def test_the_example_on_pretrained_gpt2(pretrained, monkeypatch, capsys):
    options = "--device cpu --tokens 96 --sequences 1 --window 32 --densities 0.9 --block-size 32"
    monkeypatch.setattr(sys, "argv", ["gpt2.py", *options.split()])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt2.py"), run_name="__main__")
    stock, causal, window, pruned = map(
        float, re.findall(r" (\d+\.\d+) +\d+ +\S+x$", capsys.readouterr().out, re.M)
    )
    assert causal == pytest.approx(stock, abs=0.011)
    assert 1 < stock < 100
    assert stock != window < 2 * stock
    assert pruned > stock
