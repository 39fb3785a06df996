"""Draws a job's status for a terminal. All text goes in as `Text`, so none of it is markup."""

import sys

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from reconvene.constants import UNLIMITED_RESTARTS
from reconvene.diagnosis.overview import figures, tone
from reconvene.diagnosis.snapshot import JobStatus
from reconvene.membership import stack_groups
from reconvene.text import count, duration, printable, rank_list, short_list

MAX_MEMBERS = 16
UNLIMITED_WIDTH = 10_000
_STYLES = {"good": "bold green", "warning": "bold yellow", "bad": "bold red"}


def text(words: str, style: str = "") -> Text:
    """Returns the words in a style, with control characters escaped."""
    return Text(printable(words), style, overflow="fold")


def show(drawn: RenderableType) -> None:
    """Prints what was drawn. In a file or a pipe, lines stay whole."""
    console = Console(width=None if sys.stdout.isatty() else UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(drawn)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def draw(job: JobStatus) -> RenderableType:
    """Returns a job's status as `reconvene status` shows it."""
    title = Text.assemble(
        text(job.script, "bold"),
        "  ",
        text(job.state, _STYLES[tone(job)]),
        text(f"  up {duration(job.seconds)}  job {job.job}", "dim"),
    )
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in _rows(job):
        table.add_row(f"  {label}", value)
    return Group(title, table, *([Text(), _stacks(job)] if job.stacks is not None else []))


def _rows(job: JobStatus) -> list[tuple[str, Text]]:
    rows = [("why", text(job.reason, _STYLES[tone(job)]))] if job.reason else []
    if job.dashboard:
        rows.append(("dashboard", text(job.dashboard)))
    if job.generation:
        limit = f" of {job.max_restarts}" if job.max_restarts < UNLIMITED_RESTARTS else ""
        rows.append(("generation", text(f"{job.generation}, after {job.restarts}{limit} restarts")))
    if job.members:
        workers = count(sum(each.workers for each in job.members), "worker")
        lines = [f"{workers} on {count(len(job.members), 'node')} (--nnodes={job.nnodes})"]
        width = max(len(each.host) for each in job.members[:MAX_MEMBERS])
        for each in job.members[:MAX_MEMBERS]:
            ranks = range(each.first_rank, each.first_rank + each.workers)
            lines.append(
                f"{each.host:{width}}  pid {each.pid:<7}  {rank_list(ranks) if ranks else 'loading'}"
            )
        if hidden := job.members[MAX_MEMBERS:]:
            lines.append(f"and {len(hidden)} more, which --json lists")
        rows.append(("members", text("\n".join(lines))))
    if job.spares:
        names = short_list(job.spares, lambda each: f"{each.host} (pid {each.pid})")
        rows.append(("spares" if job.members else "here", text(names)))
    if job.waiting_for not in job.reason:
        rows.append(("waiting for", text(job.waiting_for, "yellow")))
    if job.straggler:
        rows.append(("straggler", text(job.straggler, "yellow")))
    if failure := job.last_failure:
        rows.append(("last failure", text(f"{duration(failure.seconds_ago)} ago: {failure.reason}", "red")))
    if job.checkpoints and job.checkpoints.error:
        rows.append(("storage", text(job.checkpoints.error, "red")))
    rows += [(name, text(", ".join(filter(None, words)))) for name, *words in figures(job)]
    spent = (f"{duration(each)} {kind.replace('_', ' ')}" for kind, each in job.time.items() if each >= 0.005)
    rows.append(("time", text(", ".join(spent))))
    return rows


def _stacks(job: JobStatus) -> Text:
    groups = job.stacks or ()
    odd = next((each for each in groups if each.ranks == job.odd_ranks), None)
    lines = []
    for title, stack, is_odd in stack_groups.sections(groups, odd):
        lines.append(text(title, "bold red" if is_odd else "bold"))
        if stack:
            lines.append(text(stack))
    return text("\n").join(lines or [text("no worker runs", "bold")])
