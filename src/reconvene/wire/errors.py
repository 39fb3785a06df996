"""How a connection can end, or fail to begin."""


class WireError(Exception):
    """The text completes a sentence about the other end, for a status line."""


class ChannelClosed(WireError):
    pass


class ClosedHere(ChannelClosed):
    """We closed it."""


class ClosedByPeer(ChannelClosed):
    """The other end closed it on purpose."""


class Broken(ChannelClosed):
    """Neither end meant it: a reset, a crash, or bytes that break the protocol."""


class FrameTooLarge(WireError):
    """A message of ours was not sent. The channel is unharmed."""


class Unreachable(WireError):
    """No agent answered. Trying again may help."""


class Refused(Unreachable):
    """The host is up, and what we called does not listen on that port."""


class Rejected(WireError):
    """An agent answered, but its version, token or TLS settings do not match ours."""
