"""Rolls DeepSpeed engines back, resumes them otherwise than they were saved, and has them refused."""

import functools

import accelerate
import deepspeed
import engines
import kit
import peft
import pytest
import torch
import torch.distributed as dist
from engines import BF16, WARM_UP, make, step, summary, zero
from torch import nn

import reconvene as rc
from reconvene.recovery.memory.shard_exchange import undividable
from reconvene.recovery.sharding import engines as reading


def inside(function, folder=None, **values):
    state = rc.State(**values)
    if folder:
        state.checkpoint_to(folder)
    rc.elastic(function)(state)


def stored(state):
    """Returns how many elements this rank commits of each value that has any."""
    flats = state._state_store.main.flatten().items()
    return {
        name: sum(each.numel() for each in flat.tensors)
        for name, flat in flats
        if flat.tensors and name[0] != "_"
    }


def rolls_back(engine, state):
    def after_a_step():
        torch.manual_seed(dist.get_rank())
        step(engine)
        return summary(engine)

    first = summary(engine)
    expected = after_a_step()
    state.rollback()  # To before the optimizer had any state.
    assert summary(engine) == first and after_a_step() == expected
    for _ in range(3):
        step(engine)
    state.commit()
    expected = after_a_step()
    engines.backward(engine)
    engine.step()
    state.rollback()
    assert after_a_step() == expected
    state.commit()
    committed, _ = summary(engine), engine(torch.tensor([1, 2]))
    if dist.get_rank() == 1:
        state.rollback()
    step(engine)
    state.rollback()
    assert summary(engine) == committed


def reads_once(engine, state):
    step(engine)
    state.commit()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(reading, "read")
        patch.delattr(reading, "check")
        step(engine)
        state.commit()


def every_kind_rolls_back():
    for engine in engines.make_all(seed=0).values():
        inside(functools.partial(rolls_back, engine), engine=engine)
        inside(functools.partial(reads_once, engine), engine=engine)


def an_engines_members_are_stored_once():
    engine = make(zero(3) | WARM_UP)

    def train(state):
        rolls_back(engine, state)
        assert stored(state).keys() == {"engine", "engine.module"}
        assert state.model is engine.module and state.others[0] is engine.optimizer
        # In float32 ZeRO-3's masters are its partitions, which leaves Adam's two tensors.
        assert stored(state)["engine"] < 2 * stored(state)["engine.module"]

    others = [engine.optimizer, engine.basic_optimizer, engine.lr_scheduler]
    inside(train, model=engine.module, others=others, engine=engine)


def a_peft_models_base_is_left_out():
    for stage in (0, 2, 3):
        model = peft.get_peft_model(engines.Model(), peft.LoraConfig(r=2, target_modules=["hidden"]))
        engine = make(
            zero(stage), model, parameters=[each for each in model.parameters() if each.requires_grad]
        )

        def train(state, engine=engine, stage=stage):
            rolls_back(engine, state)
            assert stored(state)["engine.module"] == (14 if stage == 3 else 28) + 1

        inside(train, engine=engine)


def another_frozen_base_is_refused_under_any_stage():
    def resume(stage, change=0.0):
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=2, target_modules=["hidden"], modules_to_save=["frozen"])
        model = peft.get_peft_model(engines.Model(), settings)
        model.frozen.original_module.weight.data += stage  # As a new head differs in an unseeded script.
        model.hidden.base_layer.weight.data[-1, -1] += change  # ZeRO-3 gives it to the last rank.
        trained = [each for each in model.parameters() if each.requires_grad]
        inside(train, "bases", engine=(engine := make(zero(stage) | BF16, model, parameters=trained)))
        return engine.global_steps

    def train(state):
        step(state.engine)
        state.commit()

    assert [resume(stage) for stage in (2, 3, 2)] == [1, 2, 3]
    for stage in (2, 3):
        with pytest.raises(rc.RecoveryError, match=r"engine.base .* the frozen weights differently"):
            resume(stage, change=0.5)


def a_checkpoint_fits_another_stage():
    summaries = []

    def train(state):
        summaries.append(summary(state.engine))
        step(state.engine)
        summaries.append(summary(state.engine))
        state.commit()

    for stage, micro_batch in ((2, 2), (3, 1), (1, 6)):
        settings = zero(stage) | BF16 | {"train_micro_batch_size_per_gpu": micro_batch}
        inside(train, "stages", engine=make(settings))
    assert summaries[1] == summaries[2] != summaries[3] == summaries[4]
    with pytest.raises(rc.RecoveryError, match="ZeRO stage 0 on one side only"):
        inside(train, "stages", engine=make(zero(0) | BF16))


def an_engine_without_an_optimizer_is_restored():
    def make_one():
        config = {"train_micro_batch_size_per_gpu": 2} | zero(3)
        engine = deepspeed.initialize(model=engines.Model(), config=config)[0]
        engine(torch.tensor([1, 2]))  # The persistent parameters are gathered now.
        return engine

    def evaluate(state):
        torch.manual_seed(0)
        losses.append(state.engine(torch.tensor([1, 2])))
        state.commit()

    losses = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        inside(evaluate, "frozen", engine=make_one())
    assert losses[0] == losses[1]


def a_state_that_describes_one_partition_keeps_the_size():
    class Factored(torch.optim.AdamW):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter].setdefault("factors", torch.zeros(3)).add_(1)

    def train(state):
        step(state.engine)
        state.commit()
        assert undividable(state._state_store, None) == {("", "engine")}
        factors.append([each["factors"][0].item() for each in state.engine.optimizer.state.values()])

    factors = []
    for _ in range(2):
        inside(train, "factored", engine=make(zero(2), optimizer=Factored))
    assert factors == [[1, 1], [2, 2]]


def refusals_name_the_cause():
    def refused(words, function=lambda _: None, **values):
        with pytest.raises(rc.RecoveryError, match=words):
            inside(function, **values)

    def commits_too_soon(state):
        engines.backward(engine)
        engine.step()
        state.commit()

    class Averaging(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"average": 0}

    engine = make(zero(2))
    refused("state.optimizer .* give that engine to the same State", optimizer=engine.optimizer)
    refused("state.model .* give the State that engine", model=engine.module)
    refused("state.outer .* give the State that engine", outer=nn.Sequential(make(zero(0))))
    refused("accumulates gradients", commits_too_soon, engine=engine)
    refused("the optimizer Averaging", engine=make(zero(1), optimizer=Averaging))
    refused("zero_hpz_partition_size", engine=make(zero(2, zero_hpz_partition_size=2)))
    refused(
        "offload_optimizer to NVMe",
        engine=make(zero(2, offload_optimizer={"device": "nvme", "pin_memory": False})),
    )
    pipeline = deepspeed.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], num_stages=2)
    refused("pipeline parallelism", engine=make(zero(0), pipeline))


def accelerates_objects_roll_back():
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3} | zero(2) | WARM_UP
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
    model = engines.Model()
    optimizer = torch.optim.AdamW(model.parameters())
    engine, optimizer, scheduler = accelerator.prepare(
        model, optimizer, accelerate.utils.DummyScheduler(optimizer)
    )

    def micro_step():
        with accelerator.accumulate(engine):
            accelerator.backward(engine(torch.tensor([1, 2 + dist.get_rank()])))

    def after_a_step():
        torch.manual_seed(0)
        for _ in range(3):
            micro_step()
        return summary(engine), scheduler.get_last_lr()

    def train(state):
        after_a_step()
        state.commit()
        expected = after_a_step()
        state.rollback()
        assert engine.global_steps == 1 and after_a_step() == expected
        assert stored(state).keys() == {"model", "model.module"}
        micro_step()
        state.commit()  # accelerate is holding the step back.
        assert state.commits == 1

    inside(train, optimizer=optimizer, scheduler=scheduler, model=engine)
    with pytest.raises(rc.RecoveryError, match="give that engine"):
        inside(train, optimizer=optimizer)


rc.init()
for case in (
    every_kind_rolls_back,
    an_engines_members_are_stored_once,
    a_peft_models_base_is_left_out,
    another_frozen_base_is_refused_under_any_stage,
    a_checkpoint_fits_another_stage,
    an_engine_without_an_optimizer_is_restored,
    a_state_that_describes_one_partition_keeps_the_size,
    accelerates_objects_roll_back,
    refusals_name_the_cause,  # Last, as a pipeline changes DeepSpeed's groups for good.
):
    case()
    kit.record(event="passed", case=case.__name__)
