"""Keeps the global batch through a change of size, by accumulating more or fewer batches in a step."""

from typing import Any

from reconvene.console import say
from reconvene.recovery.data.division import Division
from reconvene.recovery.data.steps import current_split
from reconvene.text import count


def plan(
    earlier: dict[str, Any] | None, division: Division, accumulation: int, *, can_change: bool = True
) -> dict[str, Any]:
    """Returns a record of the global batch, whose "accumulation" is the one to train with.

    Args:
        earlier: The record of the training that goes on, if there is one.
        division: That of the training's loader.
        accumulation: What the script has asked for. It holds if that or the batch size has changed.
        can_change: Whether the loop would follow another accumulation.
    """
    given, wanted = [division.batch_size, accumulation], division.samples * accumulation
    if earlier and earlier["given"] == given and can_change:
        wanted = earlier["wanted"]
        accumulation = max(1, round(wanted / division.samples))
    samples = division.samples * accumulation
    ranks = current_split(None).size
    return {
        "given": given,
        "wanted": wanted,
        "accumulation": accumulation,
        "samples": samples,
        "ranks": ranks,
        # It stays true once the training has had another size or another global batch.
        "has_changed": bool(
            earlier and (earlier["has_changed"] or (earlier["ranks"], earlier["samples"]) != (ranks, samples))
        ),
    }


def announce(earlier: dict[str, Any] | None, now: dict[str, Any]) -> None:
    """Has rank 0 say what a change of size has done to the global batch, unless the script has kept that."""
    if not earlier or earlier["ranks"] == now["ranks"] or current_split(None).place:
        return
    workers, accumulation = count(now["ranks"], "worker"), now["accumulation"]
    if now["samples"] != earlier["samples"]:
        say(f"with {workers} the global batch is {now['samples']} samples, where it was {earlier['samples']}")
    elif now["given"] == earlier["given"] and accumulation != earlier["accumulation"]:
        say(
            f"with {workers} the global batch stays {now['samples']} samples, "
            f"by an accumulation of {accumulation}"
        )
