"""DeepSpeed engines of many kinds around one small model, with what trains and compares them."""

import hashlib

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import bf16_optimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed_on_cpu import TORCH_ADAM
from torch import nn

bf16_optimizer.see_memory_usage = lambda *_, **__: None  # Each call collects all garbage.

BF16 = {"bf16": {"enabled": True}}
# The scale overflows at first, and then grows until it does so again.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 1, "hysteresis": 1}}
UNCLIPPED = {"gradient_clipping": 0.0}  # In float32, stage 0 cannot clip the gradient of a scalar.
CPU = {"device": "cpu", "pin_memory": False}
WARM_UP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 20}}}


def zero(stage, **settings):
    sizes = {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 20, "sub_group_size": 30}
    return {"zero_optimization": {"stage": stage, **sizes, **settings}}


KINDS = {
    "0": zero(0) | WARM_UP | UNCLIPPED,
    "0_fp16": zero(0) | FP16,
    "0_fp16_fused": zero(0) | FP16,
    "0_autocast": zero(0) | UNCLIPPED | {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "1": zero(1, round_robin_gradients=True),
    "1_bf16": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "2_bf16": zero(2, parameter_alignment=True) | BF16 | WARM_UP,
    "2_fp16_offload": zero(2, offload_optimizer=CPU) | FP16,
    "3": zero(3) | WARM_UP,
    "3_fp16": zero(3) | FP16,
    "3_bf16_offload": zero(3, offload_optimizer=CPU, offload_param=CPU) | BF16,
}


class Model(nn.Module):
    """It has tied, frozen and scalar parameters, a buffer that differs by rank, and odd sizes."""

    def __init__(self):
        super().__init__()
        self.embedding, self.frozen, self.hidden = nn.Embedding(11, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embedding.weight
        self.frozen.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.seen += tokens.sum()
        hidden = nn.functional.dropout(self.hidden(self.frozen(self.embedding(tokens))).tanh(), 0.1)
        return nn.functional.cross_entropy((self.head(hidden) * self.gain).float(), tokens.flip(0))


class CountingAdam(torch.optim.Adam):
    """It counts its steps in a plain number, as DeepSpeed's compiled optimizers do."""

    def step(self, closure=None):
        super().step(closure)
        for parameter in (each for group in self.param_groups for each in group["params"]):
            self.state[parameter]["count"] = count = self.state[parameter].get("count", 0) + 1
            parameter.data.mul_(1 - 0.01 / count)


deepspeed.runtime.engine.FusedAdam = CountingAdam  # Stage 0 then flattens its masters.


def make(settings, model=None, optimizer=None, parameters=None, **options):
    """Returns an engine whose batch is 12 samples at any world size."""
    model = model or Model()
    config = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0}
    config |= TORCH_ADAM | {"zero_allow_untested_optimizer": True} | settings
    groups = parameters or [
        {"params": [each for each in model.parameters() if each.ndim > 1]},
        {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
    ]
    if optimizer:
        del config["optimizer"]
        options["optimizer"] = optimizer(groups, lr=0.01)
    return deepspeed.initialize(model=model, model_parameters=groups, config=config, **options)[0]


def make_all(seed):
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)

    torch.manual_seed(seed)
    own = {"optimizer": CountingAdam, "lr_scheduler": scheduler}
    engines = {
        name: make(KINDS[name], **(own if name.endswith(("offload", "fused")) else {})) for name in KINDS
    }
    torch.manual_seed(100 + dist.get_rank())
    return engines


def backward(engine):
    engine.backward(engine(torch.randint(11, (2,))))


def step(engine):
    for _ in range(engine.gradient_accumulation_steps()):
        backward(engine)
        engine.step()
    # ZeRO-1 and 2 make the views that `summary` reads when only their first group has stepped.
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()


def weights(engine):
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: each.detach().clone() for name, each in engine.module.named_parameters()}


def summary(engine):
    """Returns all of an engine's training that is equal at any size, as DeepSpeed itself shows it."""
    tensors = list(weights(engine).values())
    if not engine.zero_optimization():
        inner = engine.basic_optimizer
        tensors += [each for group in inner.param_groups for each in group["params"]]
        tensors += [inner.state[each]["exp_avg"] for each in tensors if each in inner.state]
    # Those functions take round-robin partitions for ordinary ones.
    elif engine.global_steps > engine.skipped_steps and not engine.zero_round_robin_gradients():
        for parameter in (each for each in engine.module.parameters() if each.requires_grad):
            tensors.append(safe_get_full_fp32_param(parameter))
            tensors += [safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq")]
    numbers = torch.cat([each.detach().double().flatten() for each in tensors])
    assert numbers.isfinite().all()
    return {
        "numbers": hashlib.sha256(numbers.numpy().tobytes()).hexdigest()[:12],
        "steps": [engine.global_steps, engine.micro_steps / engine.gradient_accumulation_steps()],
        "skipped": engine.skipped_steps,
        "samples": engine.global_samples,
        "lr": [group["lr"] for group in engine.basic_optimizer.param_groups],
        "scale": engine._get_optimizer_loss_scale(),
        "grad_scaler": (scaler := engine.torch_autocast_z0_gradscaler) and scaler.state_dict(),
    }
