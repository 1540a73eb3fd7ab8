"""Runs clipping and torch.optim.AdamW on the gradients in a JSON file, and prints the weights."""

import json
import sys
from pathlib import Path

import torch

task = json.loads(Path(sys.argv[1]).read_text())
dtype = getattr(torch, task["dtype"])
weights = [torch.tensor(values, dtype=dtype, requires_grad=True) for values in task["weights"]]
groups = [{"params": weights[:1], "weight_decay": 0.5}, {"params": weights[1:]}]
optimiser = torch.optim.AdamW(groups, lr=task["rate"])
for gradients in task["steps"]:
    for weight, values in zip(weights, gradients, strict=True):
        weight.grad = None if values is None else torch.tensor(values, dtype=dtype)
    torch.nn.utils.clip_grad_norm_(weights, task["max_norm"])
    optimiser.step()
json.dump([weight.tolist() for weight in weights], sys.stdout)
