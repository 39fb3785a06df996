"""Starts an agent on each host, keeps that in step with the list of hosts, and ends with the job.

The agents still agree among themselves on who is in the job. To them this is a directory and a console.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import random
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reconvene import log
from reconvene.agent.foreground import LAST_FLUSH
from reconvene.agent.signals import handle_signals
from reconvene.constants import LOOPBACK
from reconvene.errors import NEVER_FORMED, USAGE, UsageError, signal_status
from reconvene.net import addresses
from reconvene.net.connections import allow_many_connections
from reconvene.rendezvous.server import attend_all
from reconvene.ssh import discovery, hosts, placement
from reconvene.ssh.merged_output import MergedOutput
from reconvene.ssh.protocol import Progress, RemoteSpec
from reconvene.ssh.remote_agent import RemoteAgent
from reconvene.text import short_list

# Beyond the workers' grace, for agents to report and exit.
EXIT_DEADLINE = 20.0
FAILURES_OF_A_FIRST_DISCOVERY = 3


@dataclass(frozen=True)
class DriverPlan:
    mission: RemoteSpec
    listed: hosts.Hosts
    discovery: str | None
    default_slots: int | None
    limits: placement.Limits
    is_elastic: bool
    needs_directory: bool
    ssh: Sequence[str]
    start_timeout: float
    join_timeout: float
    grace: float
    signals: Sequence[signal.Signals]
    checkpoint_signal: signal.Signals | None = None
    cool_down: tuple[float, float] = (5.0, 600.0)
    """The first and the longest wait before a lost host is tried again."""
    mailbox: str | None = None


class Ending(NamedTuple):
    status: int
    is_the_jobs: bool
    """Not that of a signal to us, or of a mistake in the command line."""


def drive(plan: DriverPlan, console: MergedOutput) -> Ending:
    allow_many_connections()
    return asyncio.run(Driver(plan, console).run(), debug=False)


class Driver:
    def __init__(self, plan: DriverPlan, console: MergedOutput) -> None:
        self._plan = plan
        self._console = console
        self._say = console.output.say
        self._mission = plan.mission
        self._listed = with_slots(plan.listed, plan)
        self._remote_agents: list[RemoteAgent] = []
        self._order = itertools.count()
        self._has_started = self._has_formed = False
        self._losses: dict[str, tuple[int, float]] = {}
        """How often each host was lost, and until when it rests."""
        self._kept: set[RemoteAgent] = set()
        self._status: int | None = None
        self._deadline = time.monotonic() + plan.join_timeout
        self._was_signalled = self._has_outcome = False
        self._changed = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> Ending:
        plan = self._plan
        handle_signals(
            plan.signals,
            stop=self._on_signal,
            hurry=self._hurry,
            forward=self._forward,
            checkpoint=self._forward,
            checkpoint_signal=plan.checkpoint_signal,
        )
        with contextlib.ExitStack() as cleanup:
            async with self._tasks:
                services = [self._tasks.create_task(self._discover(plan.discovery))] if plan.discovery else []
                if plan.needs_directory:
                    is_confined = not plan.discovery and all(map(hosts.is_this_machine, plan.listed))
                    listener = cleanup.enter_context(addresses.listen(LOOPBACK if is_confined else None, 0))
                    driver = LOOPBACK if is_confined else self._mission.driver
                    port = listener.getsockname()[1]
                    self._mission = dataclasses.replace(self._mission, port=port, driver=driver)
                    services.append(self._tasks.create_task(attend_all(listener)))
                await self._oversee()
                for service in services:
                    service.cancel()
        flushed = asyncio.ensure_future(self._console.output.flushed())
        while not (await asyncio.wait([flushed], timeout=LAST_FLUSH))[0] and not self._was_signalled:
            pass  # A pager may take as long as its reader likes.
        is_a_mistake = self._status == USAGE and not self._has_outcome
        return Ending(self._status or 0, not (self._was_signalled or is_a_mistake))

    async def _oversee(self) -> None:
        while True:
            self._changed.clear()
            self._has_formed |= any(
                remote_agent.progress >= Progress.JOINED for remote_agent in self._remote_agents
            )
            for remote_agent in [
                remote_agent for remote_agent in self._remote_agents if remote_agent.status is not None
            ]:
                self._remote_agents.remove(remote_agent)
                self._mourn(remote_agent)
            if self._status is None:
                self._place()
            elif not self._remote_agents:
                return
            if self._status is not None and any(
                remote_agent.progress is Progress.SAVING for remote_agent in self._remote_agents
            ):
                self._deadline = time.monotonic() + self._plan.grace + EXIT_DEADLINE
            if time.monotonic() > self._deadline:
                self._give_up()
            with log.suppress(TimeoutError):
                async with asyncio.timeout(discovery.INTERVAL):
                    await self._changed.wait()

    def _mourn(self, remote_agent: RemoteAgent) -> None:
        assert remote_agent.status is not None
        if self._status is not None:
            return
        if remote_agent.ended_with_the_job:
            self._has_outcome = True
            self._end(remote_agent.status, None)
        elif remote_agent.is_leaving and not self._has_formed:
            if not self._remote_agents:  # Nothing is lost, so the job starts anew from the list.
                self._has_started, self._deadline = False, time.monotonic() + self._plan.join_timeout
        elif not (self._plan.is_elastic and self._remote_agents):
            self._say(remote_agent.complaint) if remote_agent.complaint else None
            self._end(remote_agent.status, signal.SIGTERM)
        elif not remote_agent.is_retiring:
            count = self._losses.get(remote_agent.host, (0, 0.0))[0] + 1
            first, longest = self._plan.cool_down
            rest = min(first * 2.0 ** min(count, 30) + random.uniform(0, first), longest)
            self._losses[remote_agent.host] = (count, time.monotonic() + rest)
            self._say(
                f"{remote_agent.complaint or f'the agent on {remote_agent.host} has ended'}; next try in {rest:.0f} s"
            )
        if self._status and remote_agent.withheld and not remote_agent.complaint:
            self._console.say_once(remote_agent.withheld, remote_agent)

    def _place(self) -> None:
        plan, listed = self._plan, self._listed
        if not (self._has_started or plan.limits.are_met_by(listed.values(), at_first=True)):
            return
        self._has_started, self._deadline = True, math.inf
        resting = [host for host, (_, until) in self._losses.items() if until > time.monotonic()]
        for host, slots, first_local_rank in placement.openings(
            listed, self._remote_agents, plan.limits, resting
        ):
            mission = dataclasses.replace(
                self._mission,
                host=host,
                slots=slots,
                first_local_rank=first_local_rank,
                order=next(self._order),
            )
            self._remote_agents.append(remote_agent := RemoteAgent(mission, self._console, self._changed.set))
            self._tasks.create_task(remote_agent.run(plan.ssh, plan.start_timeout, plan.mailbox))
        for post, can_go in placement.to_retire(listed, self._remote_agents, plan.limits):
            assert isinstance(post, RemoteAgent)
            if can_go:
                post.retire()
            elif post not in self._kept and not plan.limits.are_met_by(listed.values()):
                self._kept.add(post)
                self._say(
                    f"{post.host} is listed with fewer slots or none, but stays until the job can spare it"
                )

    async def _discover(self, command: str) -> None:
        """A script that has worked once may fail for as long as it likes: the hosts stay as they were."""
        failures, has_worked, complaint, waits_for = 0, False, "", ""
        while self._status is None:
            try:
                self._listed = with_slots(await discovery.discover(command), self._plan)
                has_worked, complaint = True, ""
            except UsageError as error:
                failures += 1
                if not has_worked and failures == FAILURES_OF_A_FIRST_DISCOVERY:
                    self._say(str(error))
                    self._end(USAGE, None)
                elif str(error) != complaint:
                    self._say(f"{(complaint := str(error))}; trying again")
            self._changed.set()
            await asyncio.sleep(discovery.INTERVAL)
            if self._has_started:
                waits_for = ""
            elif not complaint and waits_for != (waits_for := self._shortage()):
                self._say(f"waiting for {waits_for}")

    def _shortage(self) -> str:
        limits, slots = self._plan.limits, sum(each or 0 for each in self._listed.values())
        have = f"{len(self._listed)} of {limits.least_nodes} hosts"
        if limits.first_slots:
            have = f"{slots} of {limits.first_slots} slots"
        return f"the discovery script to list more: it has {have}"

    def _give_up(self) -> None:
        if self._status is None:
            self._say(f"gave up after {self._plan.join_timeout:g} s waiting for {self._shortage()}")
            self._end(NEVER_FORMED, None)
        else:
            self._say(
                f"closing the connections to {short_list([remote_agent.host for remote_agent in self._remote_agents])}: no answer"
            )
            self._deadline = math.inf
            self._kill()

    def _on_signal(self, signum: int) -> None:
        self._was_signalled = True
        if self._status is None:
            self._end(signal_status(signum), signum)

    def _end(self, status: int, signum: int | None) -> None:
        """Agents that are in the job know of its end. Any other has yet to be told."""
        self._status, self._deadline = status, time.monotonic() + self._plan.grace + EXIT_DEADLINE
        for remote_agent in self._remote_agents:
            if remote_agent.progress is Progress.DIALLING:
                remote_agent.kill()
            elif signum or remote_agent.progress is Progress.STARTED:
                remote_agent.signal(signum or signal.SIGTERM)
        self._changed.set()

    def _forward(self, signum: int) -> None:
        for remote_agent in self._remote_agents:
            remote_agent.signal(signum)

    def _hurry(self) -> None:
        for remote_agent in self._remote_agents:
            remote_agent.hurry()

    def _kill(self) -> None:
        for remote_agent in self._remote_agents:
            remote_agent.kill()


def with_slots(listed: hosts.Hosts, plan: DriverPlan) -> hosts.Hosts:
    found = {host: plan.default_slots if slots is None else slots for host, slots in listed.items()}
    if plan.limits.first_slots and (bare := [host for host, slots in found.items() if slots is None]):
        raise UsageError(
            f"no slots are given for {short_list(bare)}; write HOST:SLOTS, or pass --slots-per-host"
        )
    return found
