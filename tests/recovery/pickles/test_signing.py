"""What a peer, a mirror or another saver sends is authenticated before it is unpickled."""

import os
import pickle
import sys
import time
import types

import pytest
import torch
import torch.distributed as dist

import reconvene as rc
import reconvene.horovod.torch as hvd
from reconvene.recovery import exchange, flat_values, transfer
from reconvene.recovery.checkpoint import meeting
from reconvene.recovery.checkpoint.lease import Owner
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.data import peers
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.pickles import signing
from reconvene.recovery.pickles.signing import SigningKey, Unauthenticated
from tests.support import DEADLINE


class Planted:
    """Its pickle makes a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.releases
@pytest.mark.distributed(world_size=2)
def test_every_exchange_refuses_a_rank_without_the_key(tmp_path):
    rc.init()
    hvd.init()
    rank, group, key = dist.get_rank(), dist.group.WORLD, signing.key()
    assert key.is_the_jobs
    value = Planted(tmp_path / "called") if rank else None
    exchanges = [
        lambda: exchange.gather(value, group),
        lambda: exchange.gather([value, bytes(exchange.USUAL_SIZE)], group),
        lambda: exchange.collect(value, group),
        lambda: transfer.send({value: FlatValue(b"", [])}, 0, group) if rank else transfer.receive(1, group),
        lambda: peers.trade({0: value} if rank else {}),
    ]
    if rank:
        signing.use_secret("a guess")
        signing.loads, real = lambda _: None, signing.loads
    for attempt in exchanges:
        if rank:
            attempt()
        else:
            with pytest.raises(Unauthenticated, match="not signed with the job's key"):
                attempt()
    if rank:
        signing.loads = real
        with pytest.raises(Unauthenticated):
            exchange.scatter(None, group)
    else:
        exchange.scatter([None, Planted(tmp_path / "called")], group)
    signing.use_key(key)

    if rank:  # Horovod's own negotiation needs the key, so only the object is forged.
        sign = signing.sign
        signing.sign = lambda pickled: bytes(32) + pickled if b"mkdir" in pickled else sign(pickled)
    for attempt in (lambda: hvd.allgather_object(value), lambda: hvd.broadcast_object(value, 1) and 1 / 0):
        with pytest.raises((Unauthenticated, ZeroDivisionError) if rank else Unauthenticated):
            attempt()
    assert not (tmp_path / "called").exists()


def test_a_saver_passes_over_a_strangers_files(tmp_path, monkeypatch):
    monkeypatch.setattr(signing, "_key", SigningKey(b"the job's", True))
    (tmp_path / meeting.MESSAGES).mkdir(parents=True)
    planted = pickle.dumps(Planted(tmp_path / "called"))
    for name, data in (("1-bare.offer", planted), ("1-guessed.offer", bytes(32) + planted)):
        (tmp_path / meeting.MESSAGES / name).write_bytes(data)
    saver = meeting.Meeting(Storage.open(str(tmp_path)), 1, Owner("run", "job"), time.monotonic() + DEADLINE)
    with saver.offering("ours", lambda: None, only_helps=False):
        assert list(saver.offers().values()) == ["ours"]
    assert not (tmp_path / "called").exists()


def test_an_unsigned_message_may_hold_the_classes_of_the_elastic_functions_package(tmp_path, monkeypatch):
    monkeypatch.setattr(signing, "_key", SigningKey(b"this rank's", False))
    monkeypatch.setattr(signing, "_has_unsigned_peers", False)
    monkeypatch.setattr(signing, "_own_modules", set())
    module = types.ModuleType("trainer.main")
    module.__file__, module.__package__ = str(tmp_path / "site-packages/trainer/main.py"), "trainer"
    exec("class Meter: pass\ndef train(state): pass", vars(module))
    monkeypatch.setitem(sys.modules, "trainer", types.ModuleType("trainer"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    message = bytes(32) + pickle.dumps(module.Meter())
    with pytest.raises(Unauthenticated, match=r"uses trainer\.main\.Meter"):
        signing.loads(message)
    rc.elastic(module.train)
    assert type(signing.loads(message)) is module.Meter


def test_a_pickle_inside_an_unsigned_message_is_verified_too(tmp_path, monkeypatch):
    monkeypatch.setattr(signing, "_key", SigningKey(b"this script's", False))
    monkeypatch.setattr(signing, "_has_unsigned_peers", False)
    flat = FlatValue(pickle.dumps(Planted(tmp_path / "called")), [torch.ones(1)])
    received = signing.loads(bytes(32) + pickle.dumps(flat))
    with pytest.raises(Unauthenticated, match=r"uses posix\.mkdir"):
        flat_values.unflatten(received.treespec, int)
    assert not (tmp_path / "called").exists()


@pytest.mark.slow
def test_a_record_that_is_changed_on_its_way_to_the_mirror_is_not_kept(fleet, counting, tmp_path):
    setup = """
        import pickle
        from reconvene.recovery.memory.files import Record

        class Planted:
            def __reduce__(self):
                return os.mkdir, ("called",)

        def changed(record, mirrored=Record.mirrored):
            data, planted = mirrored(record).clone(), torch.tensor(list(pickle.dumps(Planted())))
            data[record.header.own_bytes :][: len(planted)] = planted
            return data

        if kit.rank() == 1:
            Record.mirrored = changed
    """
    script = counting(setup=setup, pause=0.01)
    fleet.configure("2")
    jobs = [fleet.start(name, command=[script]) for name in "AB"]
    errors = "".join(job.ends_with(1).err for job in jobs)
    assert "of rank 1 has been changed on its way to its mirror on rank 0" in errors
    assert not (tmp_path / "called").exists()


WITHOUT_AN_AGENT = """
    # {comment}
    import os, sys, numpy, torch, reconvene as rc, kit
    from reconvene.recovery import exchange

    rc.init()
    local = rc.ProcessSet.per_host()
    state = rc.State(model=torch.nn.Linear(2, 2), history=[numpy.ones(kit.rank() + 1)])
    state.checkpoint_to("saved")
    rc.elastic(lambda state: state.commit())(state)
    try:
        refusal = exchange.gather(os.mkdir, None) and None
    except rc.RecoveryError as error:
        refusal = str(error)
    kit.record(commits=state.commits, history=len(state.history[0]), refusal=refusal)
    """


@pytest.mark.slow
def test_without_an_agent_ranks_with_different_scripts_get_only_ordinary_values(launch, write, port):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    scripts = [write(f"{each}.py", WITHOUT_AN_AGENT.format(comment=each)) for each in ("learner", "actor")]
    jobs = [
        launch(script, launcher=[sys.executable], env=env | {"RANK": str(rank)})
        for rank, script in enumerate(scripts)
    ]
    for job in jobs:
        (record,) = job.ends_with(0).records()
        assert (record["commits"], record["history"]) == (1, 1)
        assert "uses posix.mkdir" in record["refusal"] and "RECONVENE_TOKEN" in record["refusal"]


def test_without_an_agent_the_key_comes_from_the_token_or_else_the_script(monkeypatch, write, tmp_path):
    def key_of(path, text, token=""):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        write(path, text)
        monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / path), raising=False)
        monkeypatch.setenv("RECONVENE_TOKEN", token)
        monkeypatch.setattr(signing, "_key", None)
        return signing.key()

    assert key_of("a.py", "one") == key_of("b.py", "one") != key_of("a.py", "two")
    assert (
        key_of("a.py", "one", "secret") == key_of("a.py", "two", "secret") != key_of("a.py", "one", "other")
    )
    assert key_of("a.py", "one", "secret").is_the_jobs and not key_of("a.py", "one").is_the_jobs
    assert key_of("site-packages/a.py", "public") != key_of("site-packages/a.py", "public")
