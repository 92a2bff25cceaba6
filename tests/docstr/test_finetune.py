"""The script of the Hugging Face guide, on a tiny model."""

import contextlib
import io
import re
import runpy
import sys
from functools import partial

import pytest
import torch
import transformers
from backends import on_both, results
from finetune_memory import SCRIPT, train_plainly


def run_script(arguments):
    example = runpy.run_path(str(SCRIPT))
    sys.argv = [SCRIPT.name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example["main"]()
    return list(map(float, re.findall(r"loss (\S+)", output.getvalue())))


@on_both
def test_it_resumes_on_other_ranks_and_saves_what_one_process_would(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    sizes = {"hidden_size": 24, "intermediate_size": 40, "vocab_size": 385, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    expected, losses = train_plainly(tmp_path / "tiny", runpy.run_path(str(SCRIPT))["TEXT"], 4)

    shared = ["--model", tmp_path / "tiny", "--checkpoint", tmp_path / "checkpoint"]
    first, *_ = results(run(partial(run_script, [*shared, "--steps", 2]), 3))
    last = [*shared, "--steps", 4, "--export", tmp_path / "tuned"]
    second, _ = results(run(partial(run_script, last), 2))

    assert first + second == pytest.approx(losses, abs=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(tuned.state_dict(), expected.state_dict())
    assert tuned.lm_head.weight is tuned.model.embed_tokens.weight
