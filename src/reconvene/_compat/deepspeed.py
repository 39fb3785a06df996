"""The undocumented names of DeepSpeed with which an engine's training is found. It never imports that."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from reconvene._compat import require
from reconvene._compat.torch.fsdp1 import FlatRange

_FEATURE = "this release of DeepSpeed"
_ZERO_2, _ZERO_3, _BF16 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
_FUSED, _UNFUSED, _ONLY_WEIGHTS = "FP16_Optimizer", "FP16_UnfusedOptimizer", "DeepSpeedZeRoOffload"
_OF_ENGINE = """
    global_steps global_samples skipped_steps micro_steps global_rank world_size seq_dp_world_size mpu
    basic_optimizer pipeline_parallelism has_moe_layers sequence_parallel_size autotp_size zenflow
    zero_offload_optimizer zero_offload_param zero_hpz_partition_size zero_quantized_weights
    zero_quantized_nontrainable_weights zero_quantized_gradients _config.quantization_config
    data_efficiency_enabled is_deepcompile_enabled managed_gradient_accumulation torch_autocast_z0_gradscaler
    _is_gradient_accumulation_boundary _unmanaged_backward_count
"""
_LINKS = "_hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state"
_OF_ZERO = "loss_scaler.dynamic torch_autocast_gradscaler offloaded_states averaged_gradients"
_OF_OPTIMIZERS = {
    _ZERO_2: f"""{_OF_ZERO} {_LINKS} single_partition_of_fp32_groups round_robin_bit16_groups micro_step_id
        round_robin_bit16_offsets all_grad_tensors cpu_offload reset_cpu_buffers
        _release_preflattened_grad_buffers""",
    _ZERO_3: f"{_OF_ZERO} fp32_partitioned_groups_flat fp16_groups sub_group_to_group_id _overflow_clean_up",
    _BF16: "using_real_optimizer fp32_groups_flat_partition bf16_groups",
    _FUSED: "loss_scale_config.dynamic_loss_scale fp32_groups_flat fp16_groups",
    _UNFUSED: "loss_scale_config.dynamic_loss_scale fp32_groups fp16_groups",
    _ONLY_WEIGHTS: "empty_partition_cache",
}
_OFFLOADED_GRADIENTS = [
    f"_offload_{each}_param_ids" for each in ("accumulated", "partition_only", "unpublished")
]
_OF_PARTITIONED = ("ds_shape", "ds_numel", "ds_zero_partition_rank", "ds_tensor.ds_numel", "ds_status.name")
_OF_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


class Master(NamedTuple):
    """A tensor that an engine's optimizer steps in place of some parameters. It may be one of them."""

    tensor: Tensor
    group: int
    parameters: Sequence[Tensor]
    ranges: Sequence[tuple[FlatRange, int]] = ()
    """Under ZeRO, this rank's range of each parameter, and where that starts in the tensor."""


def engine_class() -> Any:
    """Returns DeepSpeedEngine, or an empty tuple if the script has not imported it."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())


def is_engine(value: object) -> bool:
    """Tells whether a value is a DeepSpeedEngine."""
    return isinstance(value, engine_class())


def is_optimizer(value: object) -> bool:
    """Tells whether a value is one of DeepSpeed's wrappers of an optimizer, or accelerate's around that."""
    own = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", ())
    return isinstance(value, (own, _of_accelerate("DeepSpeedOptimizerWrapper")))


def unwrapped(value: Any) -> object:
    """Returns what accelerate has wrapped for DeepSpeed, and any other value as it is."""
    if isinstance(value, _of_accelerate("DeepSpeedOptimizerWrapper")):
        return value.optimizer
    return value.scheduler if isinstance(value, _of_accelerate("DeepSpeedSchedulerWrapper")) else value


def _of_accelerate(name: str) -> Any:
    return getattr(sys.modules.get("accelerate.utils.deepspeed"), name, ())


def members(engine: Any) -> list[object]:
    """Returns the objects that an engine trains with, which a script may hold too."""
    optimizers = engine.optimizer, inner_optimizer(engine), getattr(engine, "basic_optimizer", None)
    return [each for each in (engine.module, engine.lr_scheduler, *optimizers) if each is not None]


def inner_optimizer(engine: Any) -> Optimizer | None:
    """Returns the optimizer that steps an engine's masters. An engine for inference has none."""
    inner = engine.optimizer.optimizer if is_optimizer(engine.optimizer) else engine.optimizer
    return inner if isinstance(inner, Optimizer) else None


def _kind(engine: Any) -> str:
    return type(engine.optimizer).__name__


def unsupported(engine: Any) -> str:
    """Names a setting under which an engine's training is not all found here, if there is one.

    Raises:
        UnsupportedRelease: This release lacks one of the names.
    """
    require(engine, *_OF_ENGINE.split(), feature=_FEATURE)
    if setting := next((name for name, is_on in _settings(engine) if is_on), ""):
        return setting
    require(engine.optimizer, *_OF_OPTIMIZERS.get(_kind(engine), "").split(), feature=_FEATURE)
    if _kind(engine) == _ZERO_2 and engine.optimizer.cpu_offload:
        require(engine.optimizer, *_OFFLOADED_GRADIENTS, feature=_FEATURE)
    if _kind(engine) == _BF16 and engine.optimizer.using_real_optimizer:
        require(engine.optimizer, *_LINKS.split(), feature=_FEATURE)
    if scaler := _loss_scaler(engine):
        require(scaler, *_OF_SCALER, feature=_FEATURE)
    if engine.zero_optimization_stage() == 3:
        for parameter in itertools.islice(engine.module.parameters(), 1):
            require(parameter, *_OF_PARTITIONED, feature=_FEATURE)
    return ""


def _settings(engine: Any) -> Iterator[tuple[str, object]]:
    """Yields each unsupported setting, and whether it is on."""
    optimizer, parameters = engine.zero_offload_optimizer(), engine.zero_offload_param()
    yield "pipeline parallelism", engine.pipeline_parallelism
    yield "MoE layers", engine.has_moe_layers
    yield "tensor_parallel.autotp_size", engine.autotp_size() > 1
    yield "sequence parallelism", engine.sequence_parallel_size > 1
    yield "model parallelism (mpu=)", engine.mpu is not None or engine.seq_dp_world_size != engine.world_size
    yield "hybrid_engine", type(engine).__name__ == "DeepSpeedHybridEngine"
    yield "offload_optimizer to NVMe", optimizer and optimizer.device == "nvme"
    yield "offload_param to NVMe", parameters and parameters.device == "nvme"
    yield "offload_optimizer.ratio", hasattr(engine.optimizer, "backup_optimizer")
    yield "zenflow", engine.zenflow
    yield "zero_hpz_partition_size", engine.zero_hpz_partition_size() > 1
    yield "zero_quantized_weights", engine.zero_quantized_weights()
    yield "zero_quantized_nontrainable_weights", engine.zero_quantized_nontrainable_weights()
    yield "zero_quantized_gradients", engine.zero_quantized_gradients()
    formats = vars(engine._config.quantization_config).values()
    yield "quantized training", any(getattr(each, "enabled", False) for each in formats)
    yield "data_efficiency", engine.data_efficiency_enabled()
    yield "compile.deepcompile", engine.is_deepcompile_enabled()
    yield "OptimizedLinear", any(hasattr(each, "ds_optim_param") for each in engine.module.parameters())
    yield "the optimizer Muon", type(inner_optimizer(engine)).__name__ == "MuonWithAuxAdam"
    is_known = _kind(engine) in _OF_OPTIMIZERS or isinstance(engine.optimizer, Optimizer | None)
    yield f"the optimizer {_kind(engine)}", not is_known


def is_partitioned(parameter: Tensor) -> bool:
    """Tells whether ZeRO-3 has partitioned a parameter."""
    return "ds_tensor" in vars(parameter)


def is_managed(parameter: Tensor) -> bool:
    """Tells whether ZeRO has a parameter's true values, in its partition or in a master."""
    return is_partitioned(parameter) or "_hp_mapping" in vars(parameter)


def is_gathered(parameter: Any) -> bool:
    """Tells whether a partitioned parameter is whole on this rank, as the persistent ones mostly are."""
    return bool(parameter.ds_status.name != "NOT_AVAILABLE")


def partition(parameter: Any) -> Tensor:
    """Returns this rank's elements of a partitioned parameter, and any padding after them."""
    local: Tensor = parameter.ds_tensor
    return local


def partition_range(parameter: Any) -> FlatRange:
    """Returns the range that this rank has of a partitioned parameter."""
    size = parameter.ds_tensor.ds_numel
    start = parameter.ds_zero_partition_rank * size
    return _range(parameter.ds_shape, start, start + size)


def _range(shape: Any, start: int, stop: int) -> FlatRange:
    """Returns those of a parameter's elements that lie between two indices, which may be out of bounds."""
    start, stop = (max(0, min(each, shape.numel())) for each in (start, stop))
    strides = tuple(shape[at + 1 :].numel() for at in range(len(shape)))
    return FlatRange(tuple(shape), strides, start, stop - start, (stop - start,))


def release_parameters(engine: Any) -> None:
    """Drops ZeRO-3's gathered copies with no collective. The next forward pass gathers them again."""
    if _kind(engine) in (_ZERO_3, _ONLY_WEIGHTS):
        engine.optimizer.empty_partition_cache()


def master_tensors(engine: Any) -> list[Tensor]:
    """Returns the tensors of `masters`, in far less time."""
    if _kind(engine) == _ZERO_3:  # Its optimizer's groups are empty between steps.
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    inner = inner_optimizer(engine)
    return [each for group in inner.param_groups for each in group["params"]] if inner else []


def is_zero(engine: Any) -> bool:
    """Tells whether each rank has a partition of an engine's masters."""
    return _kind(engine) in (_ZERO_2, _ZERO_3, _BF16) and inner_optimizer(engine) is not None


def masters(engine: Any) -> Iterator[Master]:
    """Yields what an engine's optimizer steps."""
    outer, inner, kind = engine.optimizer, inner_optimizer(engine), _kind(engine)
    if kind == _ZERO_3:
        for index, tensor in enumerate(outer.fp32_partitioned_groups_flat):
            parameters = outer.fp16_groups[index]
            starts = itertools.accumulate((each.ds_tensor.ds_numel for each in parameters), initial=0)
            ranges = list(zip(map(partition_range, parameters), starts, strict=False))
            yield Master(tensor, outer.sub_group_to_group_id[index], parameters, ranges)
        return
    for index, group in enumerate(inner.param_groups if inner else ()):
        tensors = group["params"]
        if kind == _ZERO_2:
            parameters, starts = outer.round_robin_bit16_groups[index], outer.round_robin_bit16_offsets[index]
            yield _of_flat_group(tensors[0], index, parameters, starts, engine.global_rank)
        elif kind == _BF16:
            parameters = outer.bf16_groups[index]
            starts = itertools.accumulate((each.numel() for each in parameters), initial=0)
            yield _of_flat_group(tensors[0], index, parameters, starts, engine.global_rank)
        elif kind == _FUSED:
            yield Master(tensors[0], index, outer.fp16_groups[index])
        else:
            pairs = zip(tensors, outer.fp16_groups[index] if kind == _UNFUSED else tensors, strict=True)
            yield from (Master(tensor, index, [parameter]) for tensor, parameter in pairs)


def _of_flat_group(tensor: Tensor, group: int, parameters: Any, starts: Any, rank: int) -> Master:
    """Returns a rank's equal share of parameters that begin at these indices of one flat tensor."""
    first, size = rank * len(tensor), len(tensor)
    ranges = [
        (_range(each.shape, first - start, first + size - start), max(0, min(start - first, size)))
        for each, start in zip(parameters, starts, strict=False)
    ]
    return Master(tensor, group, parameters, ranges)


def has_offloaded_states(engine: Any) -> bool:
    """Tells whether `offload_states` has taken tensors away."""
    return _kind(engine) in (_ZERO_2, _ZERO_3) and bool(engine.optimizer.offloaded_states)


def _loss_scaler(engine: Any) -> Any:
    """Returns the object that has the loss scale, if that is dynamic."""
    outer, kind = engine.optimizer, _kind(engine)
    if kind in (_ZERO_2, _ZERO_3) and outer.loss_scaler.dynamic:
        return outer.loss_scaler
    is_dynamic = kind in (_FUSED, _UNFUSED) and outer.loss_scale_config.dynamic_loss_scale
    return outer.loss_scale_config if is_dynamic else None


def loss_scale(engine: Any) -> dict[str, Any]:
    """Returns what training changes in a dynamic loss scaler."""
    scaler = _loss_scaler(engine)
    return {name: getattr(scaler, name) for name in _OF_SCALER} if scaler else {}


def set_loss_scale(engine: Any, saved: dict[str, Any]) -> None:
    """Restores what `loss_scale` has returned."""
    if scaler := _loss_scaler(engine):
        vars(scaler).update({name: saved[name] for name in _OF_SCALER if name in saved})


def grad_scaler(engine: Any) -> Any:
    """Returns the GradScaler that an engine has under `torch_autocast` with float16, or None."""
    is_zeros = _kind(engine) in (_ZERO_2, _ZERO_3)
    return engine.optimizer.torch_autocast_gradscaler if is_zeros else engine.torch_autocast_z0_gradscaler


def accumulation_period(engine: Any) -> int:
    """Returns after how many `micro_steps` an engine steps, or 0 if it is told when, as by accelerate."""
    counts = engine.managed_gradient_accumulation() and engine._is_gradient_accumulation_boundary is None
    return int(engine.gradient_accumulation_steps()) if counts else 0


def is_accumulating(engine: Any) -> bool:
    """Tells whether an engine has gradients that wait for its optimizer's next step."""
    if period := accumulation_period(engine):
        # Under accelerate the two counters are equal, and a restored engine has yet to be told who counts.
        return bool(engine.micro_steps % period and engine.micro_steps != engine.global_steps)
    return engine._is_gradient_accumulation_boundary is False or engine._unmanaged_backward_count > 0


def drop_gradients(engine: Any) -> None:
    """Forgets the backward passes since the last step, as DeepSpeed does after an overflow."""
    outer, kind = engine.optimizer, _kind(engine)
    engine._unmanaged_backward_count = 0
    if engine._is_gradient_accumulation_boundary is False:
        engine.set_gradient_accumulation_boundary(True)
    if inner_optimizer(engine):
        outer.zero_grad()
    if kind == _ZERO_3:
        outer._overflow_clean_up(outer.loss_scale)
    elif kind == _ZERO_2:
        outer.micro_step_id = -1
        outer._release_preflattened_grad_buffers()
        for gradients in (outer.averaged_gradients, outer.all_grad_tensors):
            gradients.update(dict.fromkeys(gradients))
        if outer.cpu_offload:
            outer.reset_cpu_buffers()
            vars(outer).update({name: set() for name in _OFFLOADED_GRADIENTS})


def refresh_views(engine: Any) -> None:
    """Updates what DeepSpeed derives from an optimizer's state and settings, after those were loaded."""
    if not (inner := inner_optimizer(engine)):
        return
    if _kind(engine) in (_ZERO_2, _BF16):  # These views serve `safe_get_full_optimizer_state`.
        engine.optimizer._hp_optimizer_states_linked = False
        if any(inner.state.values()):
            engine.optimizer._lazy_init_hp_params_optimizer_state()
    if type(engine.lr_scheduler).__module__ == "deepspeed.runtime.lr_schedules":
        engine.lr_scheduler._last_lr = [group["lr"] for group in inner.param_groups]


def has_partitions(module: nn.Module) -> bool:
    """Tells whether ZeRO-3 has partitioned a module."""
    return bool(engine_class()) and any(map(is_partitioned, module.parameters()))
