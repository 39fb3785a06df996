"""Goes through an epoch with Horovod's sampler, as long as the file `done` is not there."""

import os
import time

import horovod.torch as hvd
import kit
import torch

hvd.init()
kit.record(event="start", host=os.environ["HOROVOD_HOSTNAME"])
sampler = hvd.elastic.ElasticSampler(range(100_000), shuffle=False)


@hvd.elastic.run
def train(state):
    place = [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()]
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
    variables = [int(os.environ[f"HOROVOD_{name}"]) for name in names]
    kit.record(event="enter", size=hvd.size(), place=place, variables=variables)
    for number, index in enumerate(sampler):
        state.seen += hvd.allgather(torch.tensor([index])).tolist()
        sampler.record_batch(number, 1)
        kit.record(event="step", size=hvd.size())
        state.commit() if os.environ.get("COMMITS", "1") else state.check_host_updates()
        if hvd.broadcast_object(os.path.exists("done")):
            break
        time.sleep(0.05)


train(state := hvd.elastic.TorchState(sampler=sampler, seen=[]))
kit.record(event="end", whole=state.seen == list(range(len(state.seen))) and len(state.seen) > 0)
