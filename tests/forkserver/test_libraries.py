"""The module-level state of the libraries that training scripts import most, in warm and in cold workers."""

import json
import re
import sys

import pytest

from reconvene.forkserver.harmless import HARMLESS
from tests.support import SCRIPTS

SCRIPT = """
    import numpy, numpy.random
    import torch, torch.distributed, torch.optim, torch.utils.data
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
    import datasets
    import accelerate
    import lightning
    import torchmetrics
    import peft
    import huggingface_hub
    import einops
    import pandas
    import scipy.stats
    import sklearn.metrics, sklearn.model_selection
    from PIL import Image
    import matplotlib.pyplot
    import tqdm.auto
    import yaml
    import tensorboard, torch.utils.tensorboard
    import hydra, omegaconf
    # The rest of those that are listed as harmless, or are repaired.
    import dask.system, distributed, networkx, opentelemetry.context, wsgiref.handlers
    import wandb, deepspeed
    from trl import SFTTrainer
    import os, sys, kit, module_state
    # It replaces its own module as it loads, and a worker that repeats our statement fills the new one.
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
    variables = os.environ  # So nothing is preloaded that a cold worker would import only later.
    module_state.write(f"{os.environ['TEST_STATES']}/{kit.rank()}.json")
    os._exit(0)
"""
# Where a warm worker may differ, with the listed module whose reason holds for it, or else a reason.
DIFFERENCES = {
    r"filelock\._core\._fork:": "filelock",
    r"(datasets|huggingface_hub)\..*(\._cache\[|\._fs_token_|\._latest)": "fsspec.spec",
    r"joblib\._multiprocessing_helpers:(name|_rand)": "joblib._multiprocessing_helpers",
    r"logging:_startTime": "logging",
    r"numpy\.f2py\.rules:": "numpy.f2py.rules",
    r"opentelemetry\.\S+_KEY$": "opentelemetry.context",
    r"rich\.style:_id_generator": "rich.style",
    r"tempfile:_name_sequence": "tempfile",
    r"torch\.distributed\._composable\.contract:\w+_KEY": "torch.distributed._composable.contract",
    r"wandb:Settings\.__pydantic_\S+\.slots\[\d+\]$": "wandb.sdk.wandb_settings",
    r"wandb\b.*_last_print": "wandb.sdk.lib.retry",
    r"weakref:finalize\._index_iter": "wandb's two folders have been made twice",
    r"deepspeed\..*\.max_mem": "deepspeed.accelerator.cpu_accelerator",
    r"sympy\b.*\.slots\[0\]$": "a Dummy's index only keeps it apart from others in the process",
    r"psutil:_last_(per_)?cpu_times": "the first `cpu_percent` counts from the import",
    r"torch\.cuda:_queued_calls|linecache:cache": "tracebacks of the import, with the fork server's frames",
    r"(sys|inspect):\S+reconvene|.*loggerDict\['reconvene": "the fork server's own modules stay loaded",
    r"sys:path_importer_cache|.*\._abc_impl": "these are caches of Python's",
    r"scipy\.sparse\._data:(name|npfunc)": "it is the last of a set of objects, whose order is by address",
    r"(posix:environ|wsgiref\.handlers:BaseHandler\.os_environ)\[b?'(MASTER_|RECONVENE_J|TEST_|TORCHEL)": (
        "these variables belong to the job"
    ),
}


def differences(warm, cold):
    """The places where cold workers agree and a warm one does not, or where only the cold ones differ."""
    found = {}
    for where in {where for other in (warm[1], *cold) for where, _ in warm[0].items() ^ other.items()}:
        values = w0, w1, c0, c1 = [each.get(where) for each in (*warm, *cold)]
        if (w0 != c0 or w1 != c1) if c0 == c1 else w0 == w1:
            found[where] = values
    return found


@pytest.mark.slow
def test_warm_and_cold_workers_have_the_same_state(launch, write, tmp_path):
    env = {
        "HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": f"{SCRIPTS}/rare_gc:{SCRIPTS}",
    }
    # The first import of all lists the fonts, and later ones read that list.
    launch("-c", "import matplotlib.font_manager", launcher=[sys.executable], env=env).ends_with(0)
    script = write("w.py", SCRIPT)

    def run(name, *flags):
        (folder := tmp_path / name).mkdir()
        job = launch("--nproc-per-node=2", *flags, script, env=env | {"TEST_STATES": name}).ends_with(0)
        return job, [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]

    (job, warm), (_, cold) = run("warm"), run("cold", "--no-warm")
    assert "warm start" not in job.err
    assert len(warm[0]) > 300_000
    found = differences(warm, cold)
    unlisted = {
        where: values for where, values in found.items() if not re.match("|".join(DIFFERENCES), where)
    }
    assert dict(sorted(unlisted.items())[:20]) == {}
    listed = {name for names in HARMLESS.values() for name in names}
    assert [reason for reason in DIFFERENCES.values() if " " not in reason and reason not in listed] == []
