"""Fine-tune a model of Hugging Face's under tensor parallelism, without a rank that holds it whole.

    globaltensor run -n 3 finetune.py --steps 3
    globaltensor run -n 2 finetune.py --steps 6 --export tuned

The second command resumes from the checkpoint that the first has left.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import globaltensor as flow
from globaltensor.sbp import broadcast, split

TEXT = "A global tensor is one tensor on many ranks: split, broadcast, or as a partial sum."


def build(folder, everyone):
    """Return the model under its layout, with no data yet."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    flow.to_global(model, flow.placement("meta", everyone.ranks), broadcast)

    layouts = {}
    for layer, style in config.base_model_tp_plan.items():
        if style == "colwise":
            layouts[f"*.{layer}.*"] = split(0)
        elif style == "rowwise":
            layouts[f"*.{layer}.weight"] = split(1)
    layouts["*.embed_tokens.weight"] = layouts["lm_head.weight"] = split(0)
    return flow.to_global(model, sbp=layouts)


def state_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model, optimizer, checkpoint):
    """Return how many steps the checkpoint has taken."""
    state = state_of(model, optimizer, 0)
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


def train(model, optimizer, tokens):
    with flow.global_mode(tokens.placement):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def export(model, tokenizer, folder):
    whole = flow.full_state_dict(model, rank=0)
    if flow.env.get_rank() == 0:
        model.save_pretrained(folder, state_dict=whole)
        tokenizer.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--steps", type=int, default=3, help="the step to stop at (default: 3)")
    add("--checkpoint", type=Path, default="checkpoint", help="a folder that all ranks can reach")
    add("--export", type=Path, help="a folder for the model, as transformers saves it")
    options = parser.parse_args()

    torch.distributed.init_process_group("gloo")
    everyone, folder = flow.placement.all("cpu"), options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = flow.tensor([tokenizer.encode(TEXT)], placement=everyone, sbp=broadcast)

    model = build(folder, everyone)
    flow.load_safetensors(model, folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    saved = sorted(options.checkpoint.glob("step-*/.metadata"))
    done = resume(model, optimizer, saved[-1].parent) if saved else 0

    for step in range(done + 1, options.steps + 1):
        loss = train(model, optimizer, tokens)
        if flow.env.get_rank() == 0:
            print(f"step {step}  loss {loss:.4f}")
    if options.steps > done:
        state = state_of(model, optimizer, options.steps)
        dcp.save(state, checkpoint_id=options.checkpoint / f"step-{options.steps:06}")
    if options.export:
        export(model, tokenizer, options.export)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
