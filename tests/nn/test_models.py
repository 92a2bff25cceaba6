"""Unmodified models match their plain selves, and send what a hand-written version would."""

import copy
import os

import pytest
import torch
import transformers
from layouts import GRID, assert_same, on, plain, spread, traffic
from torch import nn

import globaltensor as flow

S0, S1, B = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast
SPLIT_MLPS = {"*.mlp.c_fc.weight": S1, "*.mlp.c_fc.bias": S0, "*.mlp.c_proj.weight": S0}
SPLIT_LLAMA = {"*_proj.weight": [B, S0], "*.o_proj.weight": [B, S1], "*.down_proj.weight": [B, S1]}
TOKENS = torch.randint(50, (4, 6), generator=torch.Generator().manual_seed(0))
# Well below a step of the optimizer, but for the pretrained model, which is deep and rounds more.
TOLERANCE = 1e-3 if os.environ.get("GPT2_MODEL") else 5e-5


@pytest.fixture(scope="module")
def gpt2():
    """A tiny random model, or the pretrained one that GPT2_MODEL names."""
    torch.manual_seed(0)
    if name := os.environ.get("GPT2_MODEL"):
        return transformers.GPT2LMHeadModel.from_pretrained(name).train()
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config)


def language_loss(model, tokens):
    output = model(tokens, labels=tokens)
    return output.logits, output.loss


def train(model, batch, forward):
    """Yield the logits, loss and gradients of three AdamW steps, and then the state."""
    torch.manual_seed(1)
    # With the default eps, Adam would scale rounding noise in a zero gradient up to a full step.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3)
    for step in range(3):
        optimizer.zero_grad()
        logits, loss = forward(model, batch)
        loss.backward()
        yield [logits, loss, *(p.grad for p in model.parameters() if step == 0)]
        optimizer.step()
    yield list(model.state_dict().values())


def compare_training(model, batch, forward, world_size, ranks, batch_sbp, patterns):
    """Return what the first forward pass sent."""
    expected = list(train(copy.deepcopy(model), batch, forward))

    def program():
        whole = on(",".join("B" for _ in batch_sbp.split(",")), ranks)
        ours = flow.to_global(flow.to_global(copy.deepcopy(model), **whole), sbp=patterns)
        placed, forwards = spread(batch, batch_sbp, ranks), []

        def in_global_mode(model, batch):
            with flow.global_mode(batch.placement), traffic() as sent:
                forwards.append(sent)
                return forward(model, batch)

        steps = train(ours, placed, in_global_mode)
        for wanted in expected:
            with traffic() as sent:
                found = next(steps)
            assert [entry for entry in sent if entry[2]] == [], "a weight was sent"
            assert_same(found, wanted, rtol=TOLERANCE, atol=TOLERANCE)
        return [(kind, shape) for kind, shape, _ in forwards[0]]

    return flow.simulate(program, world_size)[0]


def test_gpt2_data_parallel_sends_only_scalars(gpt2):
    sent = compare_training(gpt2, TOKENS, language_loss, 2, None, "S0", {})
    assert [(kind, shape) for kind, shape in sent if shape] == []


def test_gpt2_with_an_uneven_batch(gpt2):
    compare_training(gpt2, TOKENS[:3], language_loss, 2, None, "S0", {})


def test_gpt2_with_split_mlps_needs_one_all_reduce_each(gpt2):
    sent = compare_training(gpt2, TOKENS, language_loss, 2, None, "B", SPLIT_MLPS)
    assert [kind for kind, _ in sent] == ["P->B"] * gpt2.config.n_layer


@pytest.mark.parametrize(("sbp", "patterns"), [("S0", {}), ("B", SPLIT_MLPS)])
@pytest.mark.parametrize("do_sample", [False, True])
def test_gpt2_generates_the_same_tokens(gpt2, sbp, patterns, do_sample):
    def generate(model, tokens, seed):
        torch.manual_seed(seed)
        options = {"max_new_tokens": 5, "do_sample": do_sample, "pad_token_id": 0}
        return model.eval().generate(tokens, attention_mask=torch.ones_like(tokens), **options)

    def program():
        model = flow.to_global(flow.to_global(copy.deepcopy(gpt2), **on("B")), sbp=patterns)
        with flow.global_mode(flow.placement.all("cpu")):
            tokens = generate(model, spread(TOKENS, sbp), seed=flow.env.get_rank())
        return plain(tokens).tolist()

    expected = generate(copy.deepcopy(gpt2), TOKENS, seed=0).tolist()
    assert flow.simulate(program) == [expected] * 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_llama_on_a_grid_needs_one_all_reduce_per_attention_and_mlp(attention):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": attention}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3)
    )
    sent = compare_training(model, TOKENS, language_loss, 4, GRID, "S0,B", SPLIT_LLAMA)
    assert [kind for kind, shape in sent if shape] == ["S0,P->S0,B"] * 4


def test_convolutional_network_with_batch_norm():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 3))

    def forward(model, images):
        logits = model(images)
        return logits, nn.functional.cross_entropy(logits, images[:, 0, 0, :3].argmax(1))

    sent = compare_training(model, torch.randn(5, 2, 8, 8), forward, 2, None, "S0", {})
    assert {kind for kind, _ in sent} == {"P->B"}
