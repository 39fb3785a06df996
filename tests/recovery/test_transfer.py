"""Values get to the ranks that need them: from several donors, once for each node, and exactly."""

import collections
import errno
import itertools

import pytest
import torch
import torch.distributed as dist

import reconvene as rc
from reconvene.recovery import exchange, flat_values, pipeline, routes, runtime, transfer
from reconvene.recovery.memory import worker_memory
from reconvene.recovery.memory.files import CommitFile
from reconvene.recovery.memory.inbox import Inbox
from reconvene.recovery.pipeline import Pipeline
from reconvene.recovery.routes import Routes
from tests.support import until


def nodes_of(workers, first=0):
    starts = itertools.accumulate(workers, initial=first)
    return [list(range(start, start + count)) for start, count in zip(starts, workers, strict=False)]


@pytest.mark.parametrize("donors", [[1], [2, 1, 3], [1] * 20], ids=len)
@pytest.mark.parametrize("joiners", [[1], [3, 1, 2], [2] * 40], ids=len)
@pytest.mark.parametrize("segments", [[[1]], [[9, 9, 8], [3], [10] * 30, [7, 1]] * 2], ids=len)
def test_each_chunk_reaches_each_node_once_and_no_link_carries_it_more_than_twice(donors, joiners, segments):
    donors, joiners = nodes_of(donors), nodes_of(joiners, 100)
    plan, sizes = Routes(donors, joiners, segments), [size for chunks in segments for size in chunks]
    node_of = {rank: node[0] for node in (*donors, *joiners) for rank in node}
    views = {rank: plan.hops(rank) for rank in node_of}
    hops = sorted(set().union(*views.values()))
    # With one order, and with nothing passed on before it has come, no ranks can wait in a circle.
    assert views == {rank: [hop for hop in hops if rank in (hop.source, hop.target)] for rank in views}
    arrived = set()
    for hop in hops:
        assert hop.source < 100 or (hop.chunk, hop.source) in arrived
        arrived.add((hop.chunk, hop.target))
    everywhere = [(chunk, node[0]) for chunk in range(len(sizes)) for node in joiners]
    assert sorted((hop.chunk, node_of[hop.target]) for hop in hops) == everywhere
    assert sorted(hop.chunk for hop in hops if hop.source < 100) == list(range(len(sizes)))
    most = max(collections.Counter((hop.chunk, node_of[hop.source]) for hop in hops).values())
    assert most == (1 if len(joiners) <= max(2, len(sizes)) else 2)
    used = donors[: routes.MAX_DONOR_NODES]
    loads = [sum(sizes[hop.chunk] for hop in hops if hop.source in node) for node in used]
    assert max(loads) - min(loads) <= max(sizes)


def test_a_node_with_a_donor_of_its_own_takes_nothing_from_another():
    served = routes.assign_donors([[0], [2]], [[4, 5], [6], [3], [7]], "AABBCCDE".__getitem__)
    assert served == {0: [[4, 5], [7]], 2: [[3], [6]]}


def uneven_tensors(seed=0):
    """Of every kind, from empty to several chunks long."""
    generator = torch.Generator().manual_seed(seed)
    square = torch.rand(300, 301, generator=generator)
    odd = [
        square.T,
        square[:5, 1:4],
        (square[:2] * 1j).conj(),
        square[0, 0],
        square[0] > 0.5,
        torch.ones(0, 3),
    ]
    small = [torch.rand(size, generator=generator).bfloat16() for size in range(1, 2000, 7)]
    large = [torch.randint(255, [size], generator=generator).byte() for size in (700_001, 65_537, 2**17)]
    return [*odd, *small, *large]


def are_same(first, second):
    return [each.dtype for each in first] == [each.dtype for each in second] and all(
        map(torch.equal, first, second)
    )


@pytest.mark.releases
@pytest.mark.slow
def test_values_arrive_exactly_and_cross_to_each_node_once(distributed):
    def broadcast(nodes, donors, make, are_equal=True):
        """Returns the bytes that have gone from node to node. In truth all ranks share their files."""
        rank, sent, send = dist.get_rank(), collections.Counter(), Pipeline.send

        def counting(self, chunk, peer):
            sent[nodes[rank] + nodes[peer]] += len(chunk)
            send(self, chunk, peer)

        inbox = Inbox(worker_memory.of(runtime.current()).files, nodes, lambda: None)
        values = {"value": flat_values.flatten(make())} if rank in donors else {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Pipeline, "send", counting)
            needy = [each for each in range(5) if each not in donors]
            flat = transfer.broadcast(values, donors, needy, None, inbox, are_equal=are_equal)["value"]
        found = flat_values.unflatten(flat.treespec, lambda number: flat.tensors[number].clone())
        return found, sum(exchange.gather(sent, None), collections.Counter())

    def function():
        rc.init()
        pipeline.CHUNK, pipeline.WORTH_A_MESSAGE = 2**16, 2**12
        rank, expected = dist.get_rank(), uneven_tensors()
        once = pytest.approx(sum(each.nbytes for each in expected), rel=0.01)

        found, sent = broadcast("ABCCC", [0, 1], uneven_tensors)
        assert are_same(found, expected) and sent["AC"] + sent["BC"] == once
        assert sent["AC"] == pytest.approx(sent["BC"], abs=pipeline.CHUNK) and sent["CC"] < 1000

        found, sent = broadcast("ABBCD", [0], uneven_tensors)
        assert are_same(found, expected) and [sent["AB"], sent["BC"], sent["CD"]] == [once] * 3

        found, sent = broadcast("ABCDD", [0, 1], uneven_tensors)
        assert are_same(found, expected) and sent["AC"] + sent["DC"] == sent["BD"] + sent["CD"] == once

        found, sent = broadcast("ABCDE", [0, 1, 2, 3], lambda: [torch.tensor([7, 8], dtype=torch.uint8)])
        assert found[0].tolist() == [7, 8] and sent == {"AE": 2}

        found, sent = broadcast("ABBCC", [0, 1], lambda: uneven_tensors(rank), are_equal=False)
        assert are_same(found, uneven_tensors(1 if rank in (1, 2) else 0))
        assert sent["AC"] == sent["BB"] == once and not sent["AB"] + sent["BC"]

        if rank == 3:

            def refuse(*_, **__):
                raise OSError(errno.ENOMEM, "no room")

            CommitFile.reserve = refuse
        found, sent = broadcast("ABCCC", [0, 1], uneven_tensors)
        assert are_same(found, expected) and sent["AC"] + sent["BC"] == once and sent["CC"] > 100_000

        targets = {peer: [torch.zeros_like(each) for each in expected] for peer in range(5) if peer != rank}
        with Pipeline(None) as messages:
            messages.trade(dict.fromkeys(targets, uneven_tensors(rank)), targets)
        assert all(are_same(found, uneven_tensors(peer)) for peer, found in targets.items())

    distributed(5, max_restarts=1).run(function)


SIZES = [6_000_001, 700_000, 3, 0, *range(1000, 2000, 10)]
JOINING = """
    from reconvene.recovery import pipeline
    rc.init()
    SIZES = SOME_SIZES

    def numbers(steps):
        generator = torch.Generator().manual_seed(1)
        return [torch.randint(2**20, [size], generator=generator).float() + steps for size in SIZES]

    model = torch.nn.ParameterList(each * (rc.slot() == 0) for each in numbers(0))
    model.register_buffer("own", torch.zeros(5))
    sizes = {"send": [], "receive": []}

    def watch(name):
        real = getattr(pipeline.Pipeline, name)

        def watched(self, chunk, *arguments):
            result = real(self, chunk, *arguments)
            if dist.get_world_size() == 4 and self.group is dist.group.WORLD:
                sizes[name].append(len(chunk))
                if f"{name} {len(sizes[name])}" == os.environ.get("DIES_AFTER") and once("died"):
                    die()
            return result

        setattr(pipeline.Pipeline, name, watched)

    for name in sizes:
        watch(name)

    @rc.elastic
    def train(state):
        is_exact = all(map(torch.equal, model, numbers(state.steps)))
        size, sent = dist.get_world_size(), sum(sizes["send"]) / (4 * sum(SIZES))
        kit.record(event="enter", size=size, steps=state.steps, is_exact=is_exact, sent=sent)
        while not total(int(os.path.exists("done"))):
            if size < 4:  # The mirrors of further commits would count as the new node's traffic.
                for each in model:
                    each.data += 1
                state.steps += 1
                state.commit()
                kit.record(event="step")
            time.sleep(0.2)

    train(rc.State(model=model, steps=0))
"""


def train_on_two_nodes(fleet, script, **environment):
    fleet.configure("2:3", "--max-restarts=3", "--max-backoff=0", "--rdzv-conf=last_call_timeout=0")
    first = fleet.start("A", command=[script(JOINING.replace("SOME_SIZES", str(SIZES)))])
    fleet.start("B", command=["train.py"], env=environment)
    first.wait_for('"step"', times=2)


def assert_all_four_are_exact(fleet):
    def entries():
        return [each for agent in fleet.agents.values() for each in agent.events("enter")]

    until(lambda: len({each["RANK"] for each in entries() if each["size"] == 4}) == 4, fleet.__repr__)
    assert all(each["is_exact"] for each in entries())
    (steps,) = {each["steps"] for each in entries() if each["size"] == 4}
    assert steps >= 2


@pytest.mark.slow
def test_a_new_node_takes_the_model_once_and_half_from_each_node_that_has_it(fleet, script):
    train_on_two_nodes(fleet, script)
    fleet.start("C", "--nproc-per-node=2", command=["train.py"])
    assert_all_four_are_exact(fleet)
    assert 1 < fleet.hosts["C"].bytes_received() / (4 * sum(SIZES)) < 1.1
    shares = [fleet.agents[name].events("enter")[-1]["sent"] for name in "ABC"]
    assert shares == pytest.approx([0.5, 0.5, 0], abs=0.06)
    fleet.finish()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["donor", "joiner"])
def test_a_death_in_the_middle_of_healing_a_node_costs_no_other_worker_and_leads_to_another(
    fleet, script, victim
):
    train_on_two_nodes(fleet, script, DIES_AFTER="send 3" if victim == "donor" else "")
    fleet.hosts["B"].limit_sending(100)  # So that the death comes in the middle of a message.
    environment = {"DIES_AFTER": "receive 5" if victim == "joiner" else ""}
    fleet.start("C", "--nproc-per-node=2", command=["train.py"], env=environment)
    assert_all_four_are_exact(fleet)
    fleet.finish()
    assert fleet.has("died") and "stuck" not in fleet.agents["A"].err
