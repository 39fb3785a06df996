"""A coordinator's dealings with the directory.

It never stops knocking: so newcomers find it after a takeover, and a reborn endpoint node joins the
running job and founds no second one.
"""

from reconvene.membership import admission, directory
from reconvene.membership import events as e
from reconvene.membership.consensus import NEVER
from reconvene.membership.context import Context
from reconvene.membership.coordinator import Coordinator
from reconvene.membership.model import Value
from reconvene.membership.search import Search

RETRY = 0.2
# In a takeover every node coordinates for a moment. They should not all come knocking.
TAKEOVER = 1.0


class Listing(Value, frozen=True):
    """How a job appears in the directory."""

    endpoint: str
    job: bytes
    confined: bool


class Knocker:
    def __init__(self, context: Context, listing: Listing) -> None:
        self._context = context
        self._listing = listing
        self._asked_at = NEVER
        self._waiting = False
        self._stale = False
        self._connected = False

    def tick(self, coordinator: Coordinator, search: Search) -> None:
        context, listing = self._context, self._listing
        ledger, node = context.ledger, context.node
        settled = ledger.run or (coordinator.may_found and not coordinator.too_early)
        due = self._asked_at + (directory.REFRESH if settled else RETRY)
        if ledger.run and not coordinator.in_office and not self._connected:
            due = max(due, coordinator.out_of_office_since + TAKEOVER)
        if not self._waiting and context.clock.reached(due):
            self._asked_at, self._waiting, self._connected = context.clock.awake, True, True
            standing = ledger.standing(coordinator.in_office)
            claim = directory.Claim(
                listing.job, node.port, node.host, node.command, listing.confined, standing
            )
            context.effects.append(e.Ask(claim))

    def withdraw(self) -> None:
        self._stale = self._waiting
        if self._connected:
            self._connected = False
            self._context.effects.append(e.Withdraw())

    def answered(self, answer: directory.Answer, coordinator: Coordinator | None) -> str | None:
        """Returns the reason, if this node cannot be part of the job."""
        node, stale = self._context.node, self._stale
        self._waiting = self._stale = False
        if stale or coordinator is None or self._context.ledger.run:
            return None
        coordinator.review_soon()
        match answer:
            case directory.Yours(outsider=outsider) if outsider and outsider.command == node.command:
                return admission.loopback_clash(node.host, outsider.host)
            case directory.Yours():
                coordinator.may_found, coordinator.hint = True, self._hint(answer)
                coordinator.too_early = answer.warming_up and not self._listing.confined
            case directory.Elsewhere():
                coordinator.may_found = False
            case directory.Confined(host):
                return admission.loopback_clash(host, node.host)
            case directory.NotYet(reason):
                coordinator.obstacle = f"the endpoint {self._listing.endpoint}: {reason}"
        return None

    def _hint(self, answer: directory.Yours) -> str:
        if answer.others_forming:
            return (
                "another job is forming there too: if it should be this one, its --rdzv-id or token differs"
            )
        if self._listing.confined:
            return (
                f"the endpoint {self._listing.endpoint} is loopback, so {self._context.node.host} and any "
                "other host each look for the job on themselves"
            )
        return ""
