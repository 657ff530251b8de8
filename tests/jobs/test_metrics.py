"""The metrics over HTTP."""

import http.client
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families


def ask(address, path="/metrics", method="GET"):
    connection = http.client.HTTPConnection(address, timeout=20)
    connection.request(method, path)
    answer = connection.getresponse()
    return answer.status, answer.read().decode()


def test_they_are_served_only_on_request_and_on_loopback(volume):
    assert volume().start().stats()["metrics_address"] is None
    mount = volume().start("--metrics", "0")
    address = mount.stats()["metrics_address"]
    host, port = address.split(":")
    (mount / "file").write_bytes(bytes(1000))
    with socket.create_connection((host, port)) as silent, socket.create_connection((host, port)) as garbled:
        garbled.sendall(b"\xff\x00 what\r\n\r\n")
        assert garbled.recv(100).startswith(b"HTTP/1.1 400")
        status, text = ask(address)
        assert silent.recv(1) == b""
    values = {one.name: one.value for family in text_string_to_metric_families(text) for one in family.samples}
    assert (host, status, values["spillfs_mount_written_bytes_total"]) == ("127.0.0.1", 200, 1000)
    assert (ask(address, "/")[0], ask(address, method="POST")[0], ask(address, method="HEAD")) == (404, 405, (200, ""))
    assert "Address already in use" in volume().refusal("--metrics", address)


@pytest.mark.parametrize("address", ["http", "70000", "node7:9464", ""])
def test_a_bad_address_is_refused(volume, address):
    assert "give a port" in volume().refusal("--metrics", address)
