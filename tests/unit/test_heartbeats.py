"""How often the controller tells the nodes that it is still there."""

import pytest

from provision.ssh.session import heartbeat_interval


@pytest.mark.parametrize(
    ("sessions", "silence_timeout", "seconds"),
    [(1, 60, 2), (200, 60, 2), (500, 60, 5), (5000, 60, 10), (1000, 3600, 10), (1000, 5, 2)],
)
def test_many_nodes_get_fewer_heartbeats_but_enough_for_their_timeout(sessions, silence_timeout, seconds):
    assert heartbeat_interval(sessions, silence_timeout) == seconds
