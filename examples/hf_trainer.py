"""Fine-tune distilgpt2 with Hugging Face's Trainer, and go on after any failure or change of size.

reconvene run --nproc-per-node=2 --max-restarts=3 examples/hf_trainer.py
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from reconvene.frameworks.transformers import ReconveneCallback, last_checkpoint

CONTEXT = 32

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-steps", type=int, default=5)
options = parser.parse_args()

arguments = TrainingArguments(
    "checkpoints",
    max_steps=options.steps,
    save_steps=options.save_steps,
    save_total_limit=2,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    logging_steps=1,
    disable_tqdm=True,
)
tokens = AutoTokenizer.from_pretrained(options.model)(topics["types"], verbose=False)["input_ids"]
windows = [{"input_ids": each, "labels": each} for each in torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)]
model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = Trainer(model, arguments, train_dataset=windows, callbacks=[ReconveneCallback()])

trainer.train(resume_from_checkpoint=last_checkpoint(arguments.output_dir))
trainer.accelerator.print(f"ended at step {trainer.state.global_step}")
trainer.accelerator.end_training()
