"""The address that a rank tells the other nodes. The host's network is made up, and no socket is opened."""

import pytest

from megatron_plugin.local import addresses

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5", "eth1": "10.1.0.5"}
ROUTES = {"own-name": "127.0.0.1", "other-name": "10.1.0.5", "10.1.0.6": "10.1.0.5"}


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(addresses, "_interfaces", lambda: INTERFACES)
    monkeypatch.setattr(addresses, "_route_to", ROUTES.get)
    monkeypatch.setenv("MASTER_ADDR", "own-name")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("setting", "master", "ip"),
    [
        ("^docker0,lo", "own-name", "10.0.0.5"),
        ("^docker", "own-name", "10.0.0.5"),
        ("^=docker0,eth0", "own-name", "10.1.0.5"),
        ("eth", "own-name", "10.0.0.5"),
        ("eth", "other-name", "10.1.0.5"),
        ("=ib0,eth1", "own-name", "10.1.0.5"),
        ("=eth", "own-name", None),
        ("^docker,eth", "own-name", None),
        ("lo", "other-name", "127.0.0.1"),
    ],
)
def test_nccls_variable_is_read_as_nccl_reads_it(monkeypatch, setting, master, ip):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    monkeypatch.setenv("MASTER_ADDR", master)
    assert addresses.named_ip() == ip


def test_a_host_whose_name_resolves_to_loopback_tells_others_the_address_that_leads_to_them():
    assert addresses.reachable_ip(addresses.routed_ip(), ["10.1.0.6"]) == "10.1.0.5"


def test_without_a_rendezvous_address_no_host_tells_others_loopback(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR")
    assert addresses.reachable_ip(addresses.routed_ip(), ["127.0.0.1"]) == "10.0.0.5"


@pytest.mark.parametrize("others", [[], ["127.0.0.1"]], ids=["one host", "several on one machine"])
def test_loopback_stays_where_it_is_enough(others):
    assert addresses.reachable_ip(addresses.routed_ip(), others) == "127.0.0.1"
