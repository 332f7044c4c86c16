"""Only hosts that these tests start are ever connected to. Other addresses go to the pure classifier."""

import asyncio
import time

import pytest

from fusee.errors import RequestError
from fusee.inputs.fetch import fetch, is_public
from tests.support.web_host import web_host

INWARD = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.16.0.1 192.0.0.192 192.168.1.1
    198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:169.254.169.254
    64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fc00::1 fd00:ec2::254 fe80::1%eth0 fec0::1 ff0e::1
"""


def get(url, domains=None):
    return asyncio.run(fetch([url], domains))[url]


def test_the_classifier():
    assert [each for each in INWARD.split() if is_public(each)] == []
    assert all(map(is_public, ["8.8.8.8", "172.32.0.1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8", "2606:4700::1111"]))


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1", "127.1"])
def test_loopback_however_it_is_spelled(name):
    with web_host({"/a": b"secret"}) as host, pytest.raises(RequestError, match="Cannot fetch"):
        get(f"http://{name}:{host.server_port}/a")
    assert not host.asked


def test_a_redirect_inward(monkeypatch):
    monkeypatch.setattr("fusee.inputs.fetch.is_public", lambda address: address == "127.0.0.2")
    with web_host({"/a": b"secret"}) as inner:
        answers = {"/in": f"{inner.url}/a", "/on": "/b", "/b": b"fine", "/file": "file:///a", "/loop": "/loop"}
        with web_host(answers, "127.0.0.2") as outer:
            assert get(f"{outer.url}/on") == get(f"{outer.url}/on", ["127.0.0.2"]) == b"fine"
            for path, domains, message in [
                ("/in", None, "neither public nor among"),
                ("/in", ["127.0.0.2"], "not among allowed_media_domains"),
                ("/b", ["localhost"], "not among allowed_media_domains"),
                ("/file", None, "other than http"),
                ("/loop", None, "more than 5 times"),
                ("/absent", None, "status 404"),
            ]:
                with pytest.raises(RequestError, match=message):
                    get(outer.url + path, domains)
        assert not inner.asked
        assert get(f"http://LocalHost:{inner.server_port}/a", ["localHOST"]) == b"secret"


def test_an_endless_file_and_a_slow_one(monkeypatch):
    def endless(file):
        while True:
            file.write(bytes(2**20))

    def slow(file):
        while file.write(b"a"):
            time.sleep(0.05)

    with web_host({"/endless": endless, "/slow": slow}) as host:
        with pytest.raises(RequestError, match="at most 67108864 bytes"):
            get(f"{host.url}/endless", ["127.0.0.1"])
        monkeypatch.setattr("fusee.inputs.fetch.SECONDS", 0.3)
        with pytest.raises(RequestError, match=r"within 0\.3 s"):
            get(f"{host.url}/slow", ["127.0.0.1"])
