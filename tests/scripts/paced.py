"""Makes steps of a known length, and rank 0 writes when each ran to the file `steps`, for the true goodput.

The argument is a JSON list with a plan for each start. The last one repeats.
    load      the seconds before the first step, with a heartbeat in each if `beats_in_load` is set
    waits     it begins only once the file `go on` is there
    first     the step that it resumes from
    pace      the seconds of a step
    until     the step at which the last rank does `then`: crash, hang or kill. The file `done` ends it
    sign      heartbeat (with its step), bare (without), none, or commit
    save      with commits, a checkpoint every so many, each of which holds the training up for 0.6 s
    every     with commits, the steps from one to the next. Each has a heartbeat
    only      the one rank that gives signs
"""

import json
import os
import signal
import sys
import time

import kit

import reconvene as rc

plans = json.loads(sys.argv[1])
plan = plans[min(kit.restarts(), len(plans) - 1)]
sign = plan.get("sign", "heartbeat")
PACE, SAVE = plan.get("pace", 0.1), 0.6


def note(step, began):
    if kit.rank() == 0:
        with open("steps", "a") as file:
            print(step, began, time.time(), file=file)


def fail_at(step):
    if step != plan.get("until") or kit.rank() != int(os.environ["WORLD_SIZE"]) - 1:
        return
    if plan["then"] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if plan["then"] == "hang":
        kit.wait_for("go on")
    else:
        raise ValueError(f"\x1b[31mbad batch\x1b[0m at step {step}")


def with_heartbeats():
    step = plan.get("first", 0)
    while not os.path.exists("done"):
        began = time.time()
        fail_at(step)
        time.sleep(PACE)
        step += 1
        if sign != "none" and plan.get("only", kit.rank()) == kit.rank():
            rc.heartbeat(step if sign == "heartbeat" else None)
        note(step, began)


def with_commits():
    import torch
    import torch.distributed as dist

    from reconvene.recovery.checkpoint.checkpoints import Checkpoints

    saved_for, save = [], Checkpoints.save

    def save_slowly(*arguments):
        began = time.time()
        time.sleep(SAVE)
        save(*arguments)
        saved_for.append(time.time() - began)

    @rc.elastic
    def train(state):
        while True:
            began = time.time()
            fail_at(state.step)
            time.sleep(PACE)
            dist.all_reduce(done := torch.tensor(int(os.path.exists("done"))))
            state.step += 1
            rc.heartbeat() if state.step % plan.get("every", 1) else state.commit()
            note(state.step, began + (saved_for.pop() if saved_for else 0))
            if done:
                return

    Checkpoints.save = save_slowly
    rc.init()
    state = rc.State(weight=torch.zeros(1), step=0)
    if plan.get("save"):
        state.checkpoint_to("saved", every_commits=plan["save"])
    train(state)


if plan.get("waits"):
    kit.wait_for("go on")
for _ in range(plan.get("load", 0)):
    time.sleep(1)
    if plan.get("beats_in_load"):
        rc.heartbeat()
with_commits() if sign == "commit" else with_heartbeats()
