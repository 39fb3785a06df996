import pytest

from reconvene.net.addresses import Endpoint, parse_endpoint


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("", "localhost", 29400),
        (":7", "localhost", 7),
        (" node_1.example.:7 ", "node_1.example.", 7),
        ("10.0.0.1", "10.0.0.1", 29400),
        ("[fd00::1]", "fd00::1", 29400),
        ("[fd00::1]:0", "fd00::1", 0),
        ("fd00::1", "fd00::1", 29400),
        ("[fe80::1%eth0]:7", "fe80::1%eth0", 7),
    ],
)
def test_endpoints(text, host, port):
    assert parse_endpoint(text, 29400) == Endpoint(host, port)
    assert parse_endpoint(str(Endpoint(host, port)), None) == Endpoint(host, port)


@pytest.mark.parametrize(
    "text", ["a:", "a:b", "a:65536", "a:-1", "a b:1", "[::1", "tcp://a:1", "a:1,b:2", "a..b", "x" * 64, "a:٣"]
)
def test_what_is_no_endpoint(text):
    with pytest.raises(ValueError, match=r"expected|must be"):
        parse_endpoint(text, 29400)
