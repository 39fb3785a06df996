"""What runs in the agent's descendants: the keeper, the incubator and the store."""

from collections.abc import Iterable


def with_local_rank(arguments: Iterable[str], local_rank: int) -> list[str]:
    return [argument.replace("${local_rank}", str(local_rank)) for argument in arguments]
