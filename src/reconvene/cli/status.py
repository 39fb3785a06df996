"""`reconvene status`, which finds running jobs and shows what they answer."""

import asyncio
import contextlib
import functools
import json
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live

from reconvene import log
from reconvene.agent import kept_servers
from reconvene.cli import cool
from reconvene.cli.flags import FLAGS, job_spec
from reconvene.cli.grammar import Flag, FlagParser
from reconvene.config import etcd, script_digest
from reconvene.config.credentials import credentials, with_keys
from reconvene.config.rendezvous import C10D_PORT, parsed_endpoint
from reconvene.console import say
from reconvene.constants import DEFAULT_JOB_ID
from reconvene.diagnosis import terminal
from reconvene.diagnosis.snapshot import JobStatus
from reconvene.errors import UsageError
from reconvene.ipc.kept_folder import UnsafeFolder
from reconvene.net.connections import dial
from reconvene.net.errors import Malformed, NetworkError
from reconvene.net.handshake import DEADLINE
from reconvene.rendezvous import queries
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.finding import find_coordinator
from reconvene.rendezvous.queries import Query
from reconvene.spec import Command, CommandKind, JobSpec
from reconvene.text import duration, printable

NOT_FOUND = 1
REFRESH = 1.0

STATUS_FLAGS = (
    Flag("watch", "refresh it every second", short="w"),
    Flag("json", "one line of JSON: a list of jobs"),
    Flag("stacks", "also show every rank's stack"),
    *(
        replace(flag, group="finding a job on another machine")
        for flag in FLAGS
        if flag.name.startswith(("rdzv-", "token-", "tls-"))
    ),
)


@dataclass
class JobListing:
    """The jobs that have answered, and what has gone wrong in asking."""

    jobs: list[JobStatus] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """A line for each fork server that `--keep-warm` has kept."""


def main(argv: Sequence[str]) -> int:
    """Shows the jobs, and returns NOT_FOUND if there is none."""
    parser = FlagParser(
        "status",
        STATUS_FLAGS,
        "[JOB]",
        "Show your jobs on this machine, or with --rdzv-endpoint any job whose id and key you have.",
        "JOB is a job's id, its script, or the pid of an agent. With --rdzv-endpoint it is the script, "
        "which stands for the key of a job that has no token and no home in common with this machine.",
    )
    options, words = parser.parse(argv, {})
    if words[1:]:  # Flags may follow the job.
        options, words = parser.parse([*argv[: -len(words)], *words[1:], words[0]], {})
    if words[1:]:
        raise UsageError(
            "usage: reconvene status [flags] [JOB], or --rdzv-endpoint=HOST --rdzv-id=ID [SCRIPT]"
        )
    query = Query(bool(options.stacks))
    if options.rdzv_endpoint:
        spec = job_spec(options, _command(words[0]) if words else Command(""))
        ask = functools.partial(_ask_endpoint, _rendezvous(spec), query)
    else:
        job_id = None if options.rdzv_id == DEFAULT_JOB_ID else options.rdzv_id
        ask = functools.partial(_ask_this_machine, words[0] if words else job_id, query)
    with log.suppress(BrokenPipeError):
        return asyncio.run(_show(ask, as_json=options.json, watch=options.watch))
    return 0


async def _show(ask: Callable[[], Awaitable[JobListing]], *, as_json: bool, watch: bool) -> int:
    is_live = watch and not as_json and sys.stdout.isatty()
    with Live(auto_refresh=False) if is_live else contextlib.nullcontext() as live:
        while True:  # With --watch, until the user has seen enough.
            found = await ask()
            if live:
                live.update(_draw(found, found.errors), refresh=True)
            else:
                _print(found, as_json=as_json)
            if not watch:
                return 0 if found.jobs else NOT_FOUND
            await asyncio.sleep(REFRESH)


def _print(found: JobListing, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(msgspec.to_builtins(found.jobs)), flush=True)  # ASCII has no raw escape codes.
    elif found.jobs or found.kept:
        terminal.show(_draw(found, ()))
    for error in found.errors:
        print(printable(f"reconvene: {error}"), file=sys.stderr)


def _draw(found: JobListing, errors: Sequence[str]) -> RenderableType:
    parts = [part for job in found.jobs for part in (terminal.draw(job), "")]
    parts = [*parts, *map(terminal.text, found.kept)] if found.kept else parts[:-1]
    return Group(*parts, *(terminal.text(each, "yellow") for each in errors))


async def _ask_this_machine(wanted: str | None, query: Query) -> JobListing:
    """Lists this user's jobs and kept fork servers."""
    found = await _ask_local_agents(wanted, query)
    try:
        for server in kept_servers.listed():
            if cool.is_meant(server, wanted):
                left = f" for another {duration(server.offer.seconds_left)}" if server.offer else ""
                found.kept.append(f"The {cool.describe(server)} is kept{left}; `reconvene cool` stops it")
    except UnsafeFolder as error:
        found.errors.append(f"not looking for kept fork servers, as {error}")
    return found


async def _ask_local_agents(wanted: str | None, query: Query) -> JobListing:
    """Lists this user's jobs on this machine: all, or those with the wanted id, script or agent's pid."""

    async def ask(name: str, pid: int, query: Query) -> JobStatus | None:
        deadline = 2 * query.deadline + DEADLINE  # The agent may first try its coordinator.
        try:
            return await queries.ask(await queries.dial_local(name), query, JobStatus, deadline)
        except NetworkError as error:
            hint = "; it may be of another release" if isinstance(error, Malformed) else ""
            found.errors.append(f"the agent with pid {pid} does not answer: {error}{hint}")
            return None

    found, agents = JobListing(), sorted(queries.local_agents().items(), key=lambda each: each[1])
    agents = [agent for agent in agents if str(agent[1]) == wanted] or agents
    answers = await asyncio.gather(*(ask(*agent, Query()) for agent in agents))
    chosen = {
        (job.host, job.pid): (agent, job)  # All agents of a job answer with their coordinator's host and pid.
        for agent, job in sorted(zip(agents, answers, strict=True), key=lambda each: _has_dashboard(each[1]))
        if job and wanted in (None, job.job, job.script, os.path.basename(job.script), str(agent[1]))
    }
    found.jobs = [job for _, job in chosen.values()]
    if query.stacks:
        answers = await asyncio.gather(*(ask(*agent, query) for agent, _ in chosen.values()))
        found.jobs = [job for job in answers if job]
    if not (found.jobs or found.errors):
        which = f" that matches {wanted!r}" if wanted else ""
        found.errors.append(
            f"no job of yours{which} runs on this machine; "
            "give --rdzv-endpoint for one elsewhere, or try `reconvene report` for one that has ended"
        )
    return found


def _has_dashboard(job: JobStatus | None) -> bool:
    return bool(job and job.dashboard)


async def _ask_endpoint(rendezvous: Rendezvous, query: Query) -> JobListing:
    whom = str(rendezvous.endpoint or f"etcd at {rendezvous.etcd}")
    try:
        address = await find_coordinator(rendezvous)
        whom = f"the job's coordinator at {address}"
        channel = await dial([address.host], address.port, rendezvous.job_name, rendezvous.credentials)
        return JobListing([await queries.ask(channel, query, JobStatus, query.deadline)])
    except NetworkError as error:
        # Without a shared home, the coordinator's key is not this machine's, but an agent here has one.
        if rendezvous.credentials.are_found and (local := await _own_job_at(rendezvous, query)):
            return JobListing([local])
        return JobListing([], [f"{whom}: {error}"])


async def _own_job_at(rendezvous: Rendezvous, query: Query) -> JobStatus | None:
    """Returns the job with this id and endpoint, if this user has an agent of it on this machine."""
    wanted = (rendezvous.policy.job_id, rendezvous.meeting_place)
    found = await _ask_local_agents(wanted[0], query)
    return next((job for job in found.jobs if (job.job, job.endpoint) == wanted), None)


def _command(script: str) -> Command:
    """Returns the command that runs a script, a module or a program, whichever there is by this name."""
    for kind in (CommandKind.SCRIPT, CommandKind.MODULE, CommandKind.PROGRAM):
        if script_digest.of_command(command := Command(script, kind=kind)):
            return command
    raise UsageError(f"cannot read the script {script!r}")


def _rendezvous(spec: JobSpec) -> Rendezvous:
    on_etcd, warnings = spec.rdzv_backend in etcd.BACKENDS, list[str]()
    try:
        secrets = with_keys(credentials(spec, os.environ), spec, warnings, on_etcd=on_etcd)
    finally:
        for warning in warnings:
            say(warning)
    if on_etcd:
        cluster = etcd.etcd(spec.rdzv_endpoint, spec.rdzv_conf, os.environ)
        return Rendezvous(spec.policy, etcd=cluster, credentials=secrets)
    return Rendezvous(spec.policy, parsed_endpoint(spec.rdzv_endpoint, C10D_PORT), credentials=secrets)
