"""Run docs/examples/finetune.py on processes, and compare its memory and losses with one process.

Linux only. The model is downloaded on first use, and the temporary checkpoints take 6 GB.
"""

import argparse
import contextlib
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from resources import megabytes

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "finetune.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train_plainly(folder, text, steps):
    """Return the model and its losses, from transformers alone."""
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(text)])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


@contextlib.contextmanager
def measured():
    _ = transformers.LlamaForCausalLM, transformers.GPT2Tokenizer  # so that their code is loaded
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    idle = megabytes("VmRSS")
    yield
    print(f"peak growth {megabytes('VmHWM') - idle:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inside", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    example = runpy.run_path(str(SCRIPT))
    if (arguments := parser.parse_args().inside) is not None:
        sys.argv[1:] = arguments
        with measured():
            example["main"]()
        return
    with tempfile.TemporaryDirectory() as folder:
        for ranks, arguments in (3, "--steps 3"), (3, "--steps 6 --export tuned"), (2, "--steps 9"):
            print(f"{ranks} processes, {arguments}", flush=True)
            launch = f"-m globaltensor run --backend processes -n {ranks}".split()
            command = [sys.executable, *launch, __file__, "--inside", *arguments.split()]
            subprocess.run(command, check=True, cwd=folder)
        print("plain transformers")
        with measured():
            model, _ = train_plainly(MODEL, example["TEXT"], 6)
        tuned = transformers.AutoModelForCausalLM.from_pretrained(Path(folder, "tuned"))
        pairs = zip(model.parameters(), tuned.parameters(), strict=True)
        gaps = torch.cat([(a - b).detach().abs().flatten() for a, b in pairs])
        print(f"exported weights differ by {gaps.mean():.0e} on average, {gaps.max():.0e} at most")
    print("losses", *(f"{loss:.4f}" for loss in train_plainly(MODEL, example["TEXT"], 9)[1]))


if __name__ == "__main__":
    main()
