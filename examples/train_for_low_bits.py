"""Train distilgpt2 for Q2_K on a CPU, by distilling from its float self, and measure the gain.

It needs transformers, and the `torch` and `llama` extras.

python train_for_low_bits.py TRAINING_TEXT OTHER_TEXT FOLDER
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ggmlq
import ggmlq.training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("training_text", type=Path)
parser.add_argument("other_text", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=60)
arguments = parser.parse_args()
folder, name, context = arguments.folder, "distilbert/distilgpt2", 512
target = ggmlq.Recipe("q2_k", [ggmlq.Rule("^blk", "q2_k")])  # every layer's matrices

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
tokens = torch.tensor(tokenizer(arguments.training_text.read_text("utf-8"))["input_ids"])


def ship(label: str) -> Path:
    model.save_pretrained(folder / label)
    tokenizer.save_pretrained(folder / label)
    ggmlq.quantize_file(folder / label, folder / f"{label}.gguf", target)
    return folder / f"{label}.gguf"


def log_probabilities(which: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return which(batch).logits[0].log_softmax(-1)


untrained = ship("untrained")
teacher = copy.deepcopy(model)
# A short run meets few of the embedding's rows, and frozen weights are encoded only once.
model.requires_grad_(False)
model.transformer.h.requires_grad_(True)

quantization = ggmlq.training.prepare(model, target)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.Adam(trained, 1e-4, betas=(0.8, 0.95), fused=True)
rates = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min((step + 1) / 4, 1 - step / arguments.steps)
)
torch.manual_seed(0)
for step in range(arguments.steps):
    start = int(torch.randint(len(tokens) - context, ()))
    batch = tokens[None, start : start + context]
    with torch.no_grad():
        wanted = log_probabilities(teacher, batch)
    found = log_probabilities(model, batch)
    loss = torch.nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    rates.step()
    print(f"step {step}: KLD {loss.item():.3f}, {time.process_time():.0f} CPU seconds", flush=True)
quantization.remove()

files = [untrained, ship("trained")]
report = ggmlq.evaluate_models(folder / "untrained", files, text=arguments.other_text, tokens=4096)
for result in report.models:
    print(f"{result.path}: {result.bits_per_weight:.2f} bits, KLD {result.mean_kld:.3f}")
