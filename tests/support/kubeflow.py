"""The pods that Kubeflow's operators make of a job: their host names, and the variables that they add."""


def pytorch_job(name, workers, *, has_master=False, elastic=None):
    """`elastic` is the least number of workers."""
    names = [f"{name}-master-0"] * has_master + [f"{name}-worker-{index}" for index in range(workers)]
    pods = {}
    for rank, hostname in enumerate(names):
        pods[hostname] = variables = {"PYTHONUNBUFFERED": "1", "PET_NPROC_PER_NODE": "1"}
        variables["PET_NNODES"] = f"{elastic}:{workers}" if elastic else str(len(names))
        if has_master:
            for key, value in (("MASTER_ADDR", names[0]), ("MASTER_PORT", "23456")):
                variables |= {key: value, f"PET_{key}": value}
            variables |= {"RANK": str(rank), "PET_NODE_RANK": str(rank), "WORLD_SIZE": str(len(names))}
        if elastic:
            variables |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": f"{name}-worker-0:23456"}
    return pods


def train_job(name, nodes):
    common = {"PET_NNODES": str(nodes), "PET_NPROC_PER_NODE": "1", "PET_MASTER_PORT": "29500"}
    common["PET_MASTER_ADDR"] = f"{name}-node-0-0.{name}"
    return {f"{name}-node-0-{index}": {**common, "PET_NODE_RANK": str(index)} for index in range(nodes)}
