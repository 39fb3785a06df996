"""Fine-tunes a small GPT-2 with TRL, and reports to the tracker in its argument.

Prints `step RANK PID WORLD_SIZE TIME STEP`.
"""

import os
import sys
import time

import torch
import wandb
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from reconvene.frameworks.transformers import ReconveneCallback, last_checkpoint

WORDS, CONTEXT, SAVE_STEPS = 512, 64, 20


class PrintSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        place = f"{args.process_index} {os.getpid()} {args.world_size}"
        os.write(1, f"step {place} {time.monotonic()} {state.global_step}\n".encode())


set_seed(0)
arguments = SFTConfig(
    "checkpoints",
    max_steps=10_000,
    save_steps=SAVE_STEPS,
    save_total_limit=2,
    per_device_train_batch_size=4,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    ddp_find_unused_parameters=False,
    dataset_kwargs={"skip_prepare_dataset": True},  # As when it is in the cache from the first start.
    report_to=sys.argv[1],
    disable_tqdm=True,
)
if arguments.process_index == 0 and sys.argv[1] == "wandb":
    wandb.init(id=os.environ.get("RECONVENE_JOB_ID"), resume="allow")
vocabulary = models.WordLevel({str(word): word for word in range(WORDS)}, unk_token="0")
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), eos_token="0", pad_token="0")
sizes = {"vocab_size": WORDS, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 2, "n_head": 4}
model = AutoModelForCausalLM.from_config(
    AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **sizes)
)
tokens = torch.randint(1, WORDS, (1024, CONTEXT)).numpy()
texts = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
callbacks = [PrintSteps(), ReconveneCallback()]
trainer = SFTTrainer(model, arguments, train_dataset=texts, processing_class=tokenizer, callbacks=callbacks)
trainer.train(resume_from_checkpoint=last_checkpoint(arguments.output_dir))
