"""How a connection can end, or fail to begin."""


class NetworkError(Exception):
    """An error of a connection. Its text completes a sentence about the other end, for a status line."""


class ChannelClosed(NetworkError):
    """The channel has ended, and each subclass is a reason."""


class ClosedHere(ChannelClosed):
    """This end closed the channel."""


class ClosedByPeer(ChannelClosed):
    """The other end closed the channel on purpose."""


class Broken(ChannelClosed):
    """The channel ended against the will of both ends: by a reset, a crash, or a breach of the protocol."""


class EndOfStream(Broken):
    """The connection ended in order but with no goodbye, as it does when the other process dies."""


class Malformed(Broken):
    """The other end sent a message that this end cannot read."""


class FrameTooLarge(NetworkError):
    """A message of ours was not sent. The channel is unharmed."""


class Unreachable(NetworkError):
    """No agent answered. Trying again may help."""


class Refused(Unreachable):
    """What we called does not listen on that port, or a firewall says so."""


class Rejected(NetworkError):
    """An agent answered, but its version, keys or TLS settings do not match ours."""
