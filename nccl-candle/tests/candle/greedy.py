"""Continues prompts with the transformers library: greedy.py MODEL COUNT PROMPT...

MODEL is a name on Hugging Face. Prints, as JSON, the folder of its files and for each prompt the
new tokens, their logits and the whole text.
"""

import json
import sys

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

name, count, *prompts = sys.argv[1:]
folder = snapshot_download(
    name, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]
)
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

answers = []
for prompt in prompts:
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(
        **inputs,
        max_new_tokens=int(count),
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    [sequence] = output.sequences
    answers.append(
        {
            "tokens": sequence[inputs["input_ids"].shape[1] :].tolist(),
            "text": tokenizer.decode(sequence, skip_special_tokens=True),
            "logits": [step.max().item() for step in output.logits],
        }
    )
json.dump({"folder": folder, "answers": answers}, sys.stdout)
