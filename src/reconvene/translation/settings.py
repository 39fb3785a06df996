"""The settings of accelerate 1.16 and DeepSpeed 0.20, by the names of their options.

One that is not listed here is refused, unless accelerate is seen to turn it into a variable.
"""

_NO_TPU = "reconvene does not start jobs on TPUs"
_NO_SAGEMAKER = "reconvene does not submit jobs to SageMaker"


def _names(text: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + name for name in text.split())


# accelerate only hands these to torchrun, and so drops them for one process and under DeepSpeed's launcher.
TORCHRUNS = _names("max-restarts rdzv-backend rdzv-conf tee role log-dir monitor-interval", "--")
# Our flags that list hosts.
OUR_LISTS = _names("hosts hostfile host-discovery-script", "--")

ACCELERATE = frozenset().union(
    _names("""
        config_file quiet debug cpu use_cpu multi_gpu use_deepspeed use_fsdp use_parallelism_config
        use_megatron_lm compute_environment distributed_type mixed_precision num_processes num_machines
        num_cpu_threads_per_process enable_cpu_affinity gpu_ids same_network machine_rank main_process_ip
        main_process_port rdzv_backend module no_python main_training_function downcast_bf16 zero_stage
        offload_optimizer_device offload_param_device gradient_accumulation_steps gradient_clipping
        zero3_init_flag zero3_save_16bit_model
        """),
    _names("backend mode use_fullgraph use_dynamic use_regional_compilation", "dynamo_"),
    _names(
        "config_file hostfile exclusion_filter inclusion_filter multinode_launcher moe_layer_cls_names",
        "deepspeed_",
    ),
    _names(
        """
        version offload_params min_num_params sharding_strategy reshard_after_forward auto_wrap_policy
        transformer_layer_cls_to_wrap backward_prefetch state_dict_type forward_prefetch use_orig_params
        cpu_ram_efficient_loading sync_module_states activation_checkpointing
        activation_checkpointing_offload ignored_modules
        """,
        "fsdp_",
    ),
    _names(
        """
        dp_replicate_size dp_shard_size tp_size cp_size cp_backend cp_comm_strategy sp_size sp_backend
        sp_seq_length sp_seq_length_is_variable sp_attn_implementation
        """,
        "parallelism_config_",
    ),
)
# With FP8, accelerate makes a variable of every option that starts so.
FP8 = "fp8_"
# `accelerate config` writes these, and its launcher has flags for them, but does nothing with them.
ACCELERATE_IGNORES = _names("offload_optimizer_nvme_path offload_param_nvme_path")
# It writes these too, but its launcher takes them only from flags.
ACCELERATE_FLAGS_ONLY = ("rdzv_backend", "enable_cpu_affinity")
ACCELERATE_REFUSED = {
    **dict.fromkeys(
        _names("tpu tpu_use_cluster tpu_use_sudo tpu_name tpu_zone tpu_vm tpu_env vm env"), _NO_TPU
    ),
    **dict.fromkeys(_names("aws_access_key_id aws_secret_access_key"), _NO_SAGEMAKER),
    "mpirun_hostfile": "use --hostfile, or start reconvene under mpirun",
}
# Why not, by the `distributed_type` or `compute_environment` of accelerate's file.
PLATFORMS_REFUSED = {"XLA": _NO_TPU, "AMAZON_SAGEMAKER": _NO_SAGEMAKER}

DEEPSPEED = _names("""
    hostfile include exclude num_nodes num_gpus master_port master_addr node_rank launcher module no_python
    no_local_rank no_ssh no_ssh_check force_multi enable_each_rank_log ssh_port log_level quiet
    """)
DEEPSPEED_REFUSED = {
    "autotuning": "tune with `deepspeed` itself, and then start the job here",
    "launcher_args": "reconvene runs ssh itself, with your own configuration",
    "venv_script": "activate it here: hosts get this machine's environment, and run the same Python",
    "save_pid": "the launcher's pid is that of this command, and `reconvene status` shows it",
    **dict.fromkeys(("bind_cores_to_rank", "bind_core_list"), "see --numa-binding"),
}
INSTEAD_OF_A_LAUNCHER = (
    "start reconvene under srun or mpirun, or let it reach the hosts over ssh, as for pdsh"
)


def commands_with(option: str) -> list[str]:
    """Returns those of our commands that take a flag of this name from their launcher."""
    is_accelerates = option in {*ACCELERATE, *ACCELERATE_IGNORES} or option.startswith((FP8, "megatron_lm_"))
    owners = {"accelerate launch": is_accelerates, "deepspeed": option in {*DEEPSPEED, "num_accelerators"}}
    return [command for command, has_it in owners.items() if has_it]
