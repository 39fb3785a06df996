"""`reconvene status`: finding jobs, and asking them."""

import argparse
import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live

from reconvene import log
from reconvene.cli import grammar
from reconvene.cli.flags import FLAGS, job_spec
from reconvene.cli.grammar import Flag
from reconvene.config import etcd, rendezvous
from reconvene.config.credentials import credentials
from reconvene.diagnosis import terminal
from reconvene.diagnosis.snapshot import JobStatus
from reconvene.errors import UsageError
from reconvene.membership.model import JobPolicy
from reconvene.net.connections import dial
from reconvene.net.errors import NetworkError
from reconvene.net.handshake import DEADLINE
from reconvene.rendezvous import queries
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.finding import find_coordinator
from reconvene.rendezvous.queries import Query
from reconvene.text import printable

NOT_FOUND = 1
REFRESH = 1.0

_OF_RUN = (
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-backend",
    "rdzv-conf",
    "token-file",
    "tls-cert",
    "tls-key",
    "tls-ca",
)
OWN_FLAGS = (
    Flag("watch", "go on showing it, every second", short="w"),
    Flag("json", "one line of JSON: a list of jobs"),
    Flag("stacks", "also show where every rank stands"),
    *(flag for flag in FLAGS if flag.name in _OF_RUN),
)
BLURB = grammar.CommandHelp(
    "status",
    "Show your jobs on this machine, or with --rdzv-endpoint any job whose id and token you have.",
    "JOB is a job's id, its script, or the pid of an agent.",
    "[JOB]",
)


@dataclass
class Survey:
    jobs: list[JobStatus] = field(default_factory=list)
    troubles: list[str] = field(default_factory=list)


def status(argv: Sequence[str]) -> int:
    options, words = grammar.parse(OWN_FLAGS, argv, {}, blurb=BLURB)
    if words[1:]:  # Flags may follow the job.
        options, words = grammar.parse(
            OWN_FLAGS, [*argv[: -len(words)], *words[1:], words[0]], {}, blurb=BLURB
        )
    if words[1:] or (words and options.rdzv_endpoint):
        raise UsageError("usage: reconvene status [flags] [JOB], or --rdzv-endpoint=HOST --rdzv-id=ID")
    query = Query(bool(options.stacks))
    meeting = _meeting(options) if options.rdzv_endpoint else None
    wanted = words[0] if words else None if options.rdzv_id == "none" else options.rdzv_id

    def survey() -> Awaitable[Survey]:
        return _at_endpoint(meeting, query) if meeting else _here(wanted, query)

    with log.suppress(BrokenPipeError):
        return asyncio.run(_show(survey, as_json=options.json, watch=options.watch))
    return 0


async def _show(survey: Callable[[], Awaitable[Survey]], *, as_json: bool, watch: bool) -> int:
    is_live = watch and not as_json and sys.stdout.isatty()
    with Live(auto_refresh=False) if is_live else contextlib.nullcontext() as live:
        while True:  # With --watch, until the user has seen enough.
            found = await survey()
            if live:
                live.update(_drawn(found.jobs, found.troubles), refresh=True)
            else:
                _print(found, as_json=as_json)
            if not watch:
                return 0 if found.jobs else NOT_FOUND
            await asyncio.sleep(REFRESH)


def _print(found: Survey, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(msgspec.to_builtins(found.jobs)), flush=True)  # In ASCII, which steers no terminal.
    elif found.jobs:
        terminal.show(_drawn(found.jobs, ()))
    for trouble in found.troubles:
        print(printable(f"reconvene: {trouble}"), file=sys.stderr)


def _drawn(jobs: Sequence[JobStatus], troubles: Sequence[str]) -> RenderableType:
    parts = [part for job in jobs for part in (terminal.draw(job), "")]
    return Group(*parts[:-1], *(terminal.text(each, "yellow") for each in troubles))


async def _here(wanted: str | None, query: Query) -> Survey:
    async def ask(name: str, pid: int, query: Query) -> JobStatus | None:
        try:
            # The agent may first try its coordinator.
            return await queries.ask(
                await queries.dial_local(name), query, JobStatus, 2 * query.deadline + DEADLINE
            )
        except NetworkError as error:
            survey.troubles.append(f"the agent with pid {pid} does not answer: {error}")
            return None

    survey, agents = Survey(), sorted(queries.local_agents().items(), key=lambda each: each[1])
    glances = await asyncio.gather(*(ask(*agent, Query()) for agent in agents))
    chosen = {
        (job.host, job.pid): (agent, job)  # Agents of one job tell their coordinator's view.
        for agent, job in zip(agents, glances, strict=True)
        if job and wanted in (None, job.job, job.script, os.path.basename(job.script), str(agent[1]))
    }
    survey.jobs = [job for _, job in chosen.values()]
    if query.stacks:
        survey.jobs = list(
            filter(None, await asyncio.gather(*(ask(*agent, query) for agent, _ in chosen.values())))
        )
    if not (survey.jobs or survey.troubles):
        survey.troubles.append(
            f"no job of yours{f' that matches {wanted!r}' * bool(wanted)} runs on this machine; "
            "give --rdzv-endpoint for one elsewhere, or try `reconvene report` for one that has ended"
        )
    return survey


async def _at_endpoint(meeting: Rendezvous, query: Query) -> Survey:
    whom = str(meeting.endpoint or f"etcd at {meeting.etcd}")
    try:
        place = await find_coordinator(meeting)
        whom = f"the job's coordinator at {place}"
        channel = await dial([place.host], place.port, meeting.job_key, meeting.credentials)
        return Survey([await queries.ask(channel, query, JobStatus, query.deadline)])
    except NetworkError as error:
        return Survey([], [f"{whom}: {error}"])


def _meeting(options: argparse.Namespace) -> Rendezvous:
    policy, secrets = JobPolicy(options.rdzv_id, 1, 1), credentials(job_spec(options, ["status"]), os.environ)
    if options.rdzv_backend in etcd.BACKENDS:
        return Rendezvous(
            policy, etcd=etcd.etcd(options.rdzv_endpoint, options.rdzv_conf, os.environ), credentials=secrets
        )
    return Rendezvous(
        policy, rendezvous.parsed_endpoint(options.rdzv_endpoint, rendezvous.C10D_PORT), credentials=secrets
    )
