"""Starts an agent on each host, keeps that in step with the list of hosts, and ends with the job.

The agents still agree among themselves on who is in the job. To them the driver is a directory and a console.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import os
import random
import signal
import socket
import time
from pathlib import Path

from reconvene import log
from reconvene.agent.foreground import LAST_FLUSH
from reconvene.agent.signals import handle_signals
from reconvene.config.node import shutdown_timeout, signals_to_handle
from reconvene.config.rendezvous import timeouts
from reconvene.constants import LOOPBACK
from reconvene.errors import NEVER_FORMED, USAGE, UsageError, signal_status
from reconvene.net import addresses
from reconvene.net.connections import allow_many_connections
from reconvene.rendezvous.server import attend_all
from reconvene.ssh import discovery, hosts, placement
from reconvene.ssh.merged_output import MergedOutput
from reconvene.ssh.plan import DriverPlan
from reconvene.ssh.protocol import Progress
from reconvene.ssh.remote_agent import RemoteAgent
from reconvene.text import short_list

logger = log.get_logger(__name__)

# Seconds beyond the workers' grace, for agents to report and exit.
EXIT_DEADLINE = 20.0
# A discovery script that fails so often, before it has ever worked, ends the job.
FAILURES_OF_A_FIRST_DISCOVERY = 3


def drive(plan: DriverPlan) -> int:
    """Runs a job on the plan's hosts, and returns the exit status. It takes over this process's signals."""
    allow_many_connections()
    return asyncio.run(Driver(plan).run(), debug=False)


class Driver:
    """The launcher of one job over ssh. Creating it raises UsageError if the plan cannot work."""

    def __init__(self, plan: DriverPlan) -> None:
        self._plan = plan
        self._spec = plan.remote
        if plan.transfer_folder:
            files = {path.name: path.read_bytes() for path in Path(plan.transfer_folder).iterdir()}
            self._spec = dataclasses.replace(self._spec, files=files)
        self._ssh = plan.ssh.command()
        self._join_timeout = timeouts(self._spec.job.rdzv_conf, static=False).join
        self._exit_timeout = shutdown_timeout(self._spec.job.shutdown_timeout, os.environ) + EXIT_DEADLINE
        self._console = MergedOutput(plan)
        self._say = self._console.output.say
        self._listed = self._with_slots(plan.listed)
        self._agents: list[RemoteAgent] = []
        self._order = itertools.count()
        self._has_started = False
        """Whether enough hosts have been listed for agents to start."""
        self._has_formed = False
        """Whether any agent has ever joined the job."""
        self._losses: dict[str, tuple[int, float]] = {}
        """How often each host was lost, and until when it cools down."""
        self._kept: set[RemoteAgent] = set()
        """The agents of which the user has been told that they stay although they are not listed."""
        self._status: int | None = None
        """The exit status, once it is settled. From then on the driver only waits for the agents to end."""
        self._deadline = time.monotonic() + self._join_timeout
        """When to stop waiting, at first for enough hosts and in the end for the agents."""
        self._was_signalled = False
        self._has_outcome = False
        """Whether the status is the job's, so that a worker's 2 is not taken for a usage error."""
        self._changed = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> int:
        """Runs the job, and returns the exit status once all agents have ended and their output is shown."""
        job = self._spec.job
        handle_signals(
            signals_to_handle(job.signals_to_handle, []),
            stop=self._on_signal,
            hurry=self._hurry,
            forward=self._forward,
            checkpoint=self._forward,
            checkpoint_signal=job.checkpoint_signal,
        )
        with contextlib.ExitStack() as cleanup:
            async with self._tasks:
                services = []
                if script := self._plan.ssh.host_discovery_script:
                    services.append(self._tasks.create_task(self._discover(script)))
                if job.policy.max_nodes > 1 and not job.rdzv_endpoint:
                    listener = cleanup.enter_context(self._listen_as_directory())
                    services.append(self._tasks.create_task(attend_all(listener)))
                await self._supervise()
                for service in services:
                    service.cancel()
        flushed = asyncio.ensure_future(self._console.output.flushed())
        while not (await asyncio.wait([flushed], timeout=LAST_FLUSH))[0] and not self._was_signalled:
            pass  # A pager may take as long as its reader likes.
        is_usage_error = self._status == USAGE and not self._has_outcome
        if self._status and not (self._was_signalled or is_usage_error):
            return self._plan.failure_status or self._status
        return self._status or 0

    def _listen_as_directory(self) -> socket.socket:
        """Opens the job's rendezvous endpoint, on loopback if all hosts are this machine."""
        plan = self._plan
        is_local = not plan.ssh.host_discovery_script and all(map(hosts.is_this_machine, plan.listed))
        listener = addresses.listen(LOOPBACK if is_local else None, 0)
        address, port = LOOPBACK if is_local else self._spec.driver_address, listener.getsockname()[1]
        self._spec = dataclasses.replace(self._spec, driver_address=address, directory_port=port)
        return listener

    async def _supervise(self) -> None:
        while True:
            self._changed.clear()
            self._has_formed |= any(agent.progress >= Progress.JOINED for agent in self._agents)
            for agent in list(self._agents):
                if agent.status is not None:
                    self._agents.remove(agent)
                    self._on_exit(agent, agent.status)
            if self._status is None:
                self._start_and_retire()
            elif not self._agents:
                return
            elif any(agent.progress is Progress.SAVING for agent in self._agents):
                self._deadline = time.monotonic() + self._exit_timeout
            if time.monotonic() > self._deadline:
                self._give_up()
            timer = asyncio.get_running_loop().call_later(discovery.INTERVAL, self._changed.set)
            await self._changed.wait()
            timer.cancel()

    def _on_exit(self, agent: RemoteAgent, status: int) -> None:
        logger.info("the agent on %s has ended with status %d", agent.host, status)
        if self._status is not None:
            return
        if agent.ended_with_the_job:
            self._has_outcome = True
            self._end(status, None)
        elif agent.is_leaving and not self._has_formed:
            if not self._agents:  # Nothing is lost, so the job starts anew from the list.
                self._has_started, self._deadline = False, time.monotonic() + self._join_timeout
        elif not (self._plan.is_elastic and self._agents):
            if agent.error:
                self._say(agent.error)
            self._end(status, signal.SIGTERM)
        elif not agent.is_retiring:
            self._cool_down(agent)
        if self._status and agent.withheld and not agent.error:
            self._console.say_once(agent.withheld, agent)

    def _cool_down(self, lost: RemoteAgent) -> None:
        """Puts off the next agent on a host whose agent is gone, by Horovod's formula.

        The cool-down in `membership.policy.backoff` cannot do this. It keeps a running agent out of the job,
        and never hears of a host that ssh cannot reach, which would then be called again without pause.
        """
        count = self._losses.get(lost.host, (0, 0.0))[0] + 1
        first, longest = self._plan.cool_down
        delay = min(first * 2.0 ** min(count, 30) + random.uniform(0, first), longest)
        self._losses[lost.host] = (count, time.monotonic() + delay)
        why = lost.error or f"the agent on {lost.host} has ended"
        self._say(f"{why}; next try in {delay:.0f} s")

    def _start_and_retire(self) -> None:
        plan, listed = self._plan, self._listed
        if not (self._has_started or plan.limits.are_met_by(listed.values(), to_start=True)):
            return
        self._has_started, self._deadline = True, math.inf
        cooling_down = [host for host, (_, until) in self._losses.items() if until > time.monotonic()]
        for where in placement.to_start(listed, self._agents, plan.limits, cooling_down):
            logger.info("starting an agent for %s", where)
            spec = self._spec.with_job(host_order=next(self._order))
            variables = plan.variables | plan.host_variables.get(where.host, {})
            agent = RemoteAgent(
                spec, where, variables, self._console, plan.transfer_folder, self._changed.set
            )
            self._agents.append(agent)
            self._tasks.create_task(agent.run(self._ssh, plan.ssh.start_timeout))
        for agent, can_go in placement.to_retire(listed, self._agents, plan.limits):
            if can_go:
                agent.retire()
            elif agent not in self._kept and not plan.limits.are_met_by(listed.values()):
                self._kept.add(agent)
                self._say(
                    f"{agent.host} is listed with fewer slots or none, but stays until the job can spare it"
                )

    async def _discover(self, command: str) -> None:
        """Keeps running the discovery script. Once it has worked, a failure leaves the hosts as they are."""
        failures, has_worked, last_error, last_shortage = 0, False, "", ""
        while self._status is None:
            try:
                self._listed = self._with_slots(await discovery.discover(command))
                has_worked, last_error = True, ""
            except UsageError as error:
                failures += 1
                if not has_worked and failures == FAILURES_OF_A_FIRST_DISCOVERY:
                    self._say(str(error))
                    self._end(USAGE, None)
                elif str(error) != last_error:
                    last_error = str(error)
                    self._say(f"{error}; trying again")
            self._changed.set()
            await asyncio.sleep(discovery.INTERVAL)
            if self._has_started:
                last_shortage = ""
            elif not last_error and self._shortage() != last_shortage:
                last_shortage = self._shortage()
                self._say(f"waiting for {last_shortage}")

    def _with_slots(self, listed: hosts.Hosts) -> hosts.Hosts:
        """Gives the default number of slots to hosts without one. A job that counts slots must know all."""
        found = {host: self._plan.default_slots if slots is None else slots for host, slots in listed.items()}
        if self._plan.limits.start_slots and (bare := [host for host in found if found[host] is None]):
            raise UsageError(
                f"no slots are given for {short_list(bare)}; write HOST:SLOTS, or pass --slots-per-host"
            )
        return found

    def _shortage(self) -> str:
        limits, slots = self._plan.limits, sum(each or 0 for each in self._listed.values())
        have = f"{len(self._listed)} of {limits.min_nodes} hosts"
        if limits.start_slots:
            have = f"{slots} of {limits.start_slots} slots"
        return f"the discovery script to list more: it has {have}"

    def _give_up(self) -> None:
        if self._status is None:
            self._say(f"gave up after {self._join_timeout:g} s waiting for {self._shortage()}")
            self._end(NEVER_FORMED, None)
            return
        self._say(f"closing the connections to {short_list([each.host for each in self._agents])}: no answer")
        self._deadline = math.inf
        for agent in self._agents:
            agent.kill()

    def _on_signal(self, signum: int) -> None:
        self._was_signalled = True
        if self._status is None:
            self._end(signal_status(signum), signum)

    def _end(self, status: int, signum: int | None) -> None:
        """Settles the exit status. Agents in the job know of its end, so only a `signum` is sent to them."""
        logger.info("ending with status %d", status)
        self._status, self._deadline = status, time.monotonic() + self._exit_timeout
        for agent in self._agents:
            if agent.progress is Progress.CONNECTING:
                agent.kill()
            elif signum or agent.progress is Progress.STARTED:
                agent.signal(signum or signal.SIGTERM)
        self._changed.set()

    def _forward(self, signum: int) -> None:
        for agent in self._agents:
            agent.signal(signum)

    def _hurry(self) -> None:
        for agent in self._agents:
            agent.hurry()
