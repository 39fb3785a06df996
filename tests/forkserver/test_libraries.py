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
    import wandb
    import os, sys, kit, module_state
    module_state.write(f"{sys.argv[1]}{kit.rank()}.json")
    os._exit(0)
"""
# Where a warm worker may differ, with the listed module whose reason holds for it, or else a reason.
DIFFERENCES = {}


def differences(warm, cold):
    """The places where cold workers agree and a warm one does not, or where only the cold ones differ."""
    found = {}
    for where in set().union(*warm, *cold):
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
    jobs = [
        launch("--nproc-per-node=2", *flags, script, name, env=env).ends_with(0)
        for name, flags in (("warm", []), ("cold", ["--no-warm"]))
    ]
    (stop,) = re.findall("warm start stops before (.*)", jobs[0].err)
    assert stop.startswith("`import wandb`: it asks for a process id (in wandb.")
    warm, cold = (
        [json.loads((tmp_path / f"{name}{rank}.json").read_text()) for rank in (0, 1)]
        for name in ("warm", "cold")
    )
    assert len(warm[0]) > 300_000
    found = differences(warm, cold)
    json.dump(found, open("/tmp/warm-s/found.json", "w"))
    unlisted = {
        where: values for where, values in found.items() if not re.match("|".join(DIFFERENCES), where)
    }
    assert dict(sorted(unlisted.items())[:20]) == {}
    listed = {name for names in HARMLESS.values() for name in names}
    assert [reason for reason in DIFFERENCES.values() if " " not in reason and reason not in listed] == []
