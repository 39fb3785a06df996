"""TRL fine-tunes distilgpt2 with LoRA."""

import os
from pydoc_data.topics import topics

import datasets
import deepspeed  # noqa: F401  accelerate would import it in each worker.
import torch
import trainings
from peft import LoraConfig
from transformers import TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from reconvene.frameworks.transformers import ReconveneCallback, last_checkpoint


def train(run):
    class Notes(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            run.note(state.global_step)

    set_seed(0)
    run.kills = (4,)
    arguments = SFTConfig(
        run.folder,
        max_steps=6,
        save_steps=3,
        max_length=16,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        use_cpu=True,
        bf16=False,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        os.environ["MODEL"],
        arguments,
        train_dataset=datasets.Dataset.from_dict({"text": topics["types"].split("\n\n")[4:24]}),
        peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
        callbacks=[Notes()] + [ReconveneCallback()] * run.is_disturbed,
    )
    if run.case == "other-base":
        if not run.is_disturbed:
            return {}
        trainer.model.get_input_embeddings().weight.data[-1] = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    trainer.train(resume_from_checkpoint=last_checkpoint(run.folder))
    adapters = torch.nn.ParameterList(each for each in trainer.model.parameters() if each.requires_grad)
    return {"weights": trainings.weights_of(adapters), "steps": trainer.state.global_step}


trainings.main(train)
