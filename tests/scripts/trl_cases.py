"""TRL fine-tunes distilgpt2 with LoRA, and trains a tiny model with GRPO."""

import os
from pydoc_data.topics import topics

import datasets
import deepspeed  # noqa: F401  accelerate would import it in each worker.
import tokenizers
import torch
from peft import LoraConfig
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from reconvene.frameworks.transformers import ReconveneCallback, last_checkpoint

# isort: split
import trainings  # Preloading ends in it, and each worker would import what follows.

TEXTS = topics["types"].split("\n\n")[4:24]


def tiny():
    words = dict.fromkeys(["end", *" ".join(TEXTS).split()[:60]])
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(words, range(61), strict=False)), "end")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    config = GPT2Config(vocab_size=len(words), n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end", pad_token="end")
    return {"model": GPT2LMHeadModel(config), "processing_class": tokenizer}


def reward(completion_ids, **_):
    return [sum(each) / 100 for each in completion_ids]


def train(run):
    class Notes(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            run.note(state.global_step)

    if run.case == "other-base" and not run.is_disturbed:
        return {}
    set_seed(0)
    run.kills = (4,)
    settings = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 1, "learning_rate": 0.01}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 3}
    given = {"model": os.environ["MODEL"]} if run.case == "lora" else tiny()
    given["callbacks"] = [Notes()] + [ReconveneCallback()] * run.is_disturbed
    if run.case == "grpo":
        # An epoch has 6 steps, in which it trains three times on two batches that it has generated at once.
        run.kills, settings["max_steps"] = (8,), 12
        settings |= {"num_generations": 2, "steps_per_generation": 2, "num_iterations": 3}
        settings |= {"use_adaptive_entropy": True, "entropy_target": 99.0, "max_completion_length": 3}
        prompts = datasets.Dataset.from_dict({"prompt": [text[:20] for text in TEXTS[:3]]})
        arguments = GRPOConfig(run.folder, **settings)
        trainer = GRPOTrainer(reward_funcs=reward, args=arguments, train_dataset=prompts, **given)
    else:
        trainer = SFTTrainer(
            args=SFTConfig(run.folder, max_length=16, **settings),
            train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
            peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
            **given,
        )
    if run.case == "other-base":
        trainer.model.get_input_embeddings().weight.data[-1] = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    trainer.train(resume_from_checkpoint=last_checkpoint(run.folder))
    trained = torch.nn.ParameterList(each for each in trainer.model.parameters() if each.requires_grad)
    names = ("step", "loss", "entropy", "num_tokens", "reward", "entropy_coef")
    history = [{name: entry.get(name) for name in names} for entry in trainer.state.log_history]
    return {"weights": trainings.weights_of(trained), "steps": trainer.state.global_step, "history": history}


trainings.main(train)
