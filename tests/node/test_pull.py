"""Which failures of `docker pull` are tried again."""

from unittest.mock import Mock

import pytest

from provision.node.images import registry
from provision.shared import process
from provision.shared.errors import GpufabError

CORRUPT = process.CommandResult(1, 'failed commit on ref "layer-sha256:ab": unexpected commit digest sha256:cd')
REFUSED = process.CommandResult(1, "connection refused")
PULLED = process.CommandResult(0, "")


def pull(monkeypatch, results):
    monkeypatch.setattr(process, "stream", Mock(side_effect=results))
    registry.pull("node0:5000/image:1", print, Mock(wait=Mock(return_value=False)))


def test_a_corrupt_layer_is_pulled_again_until_containerd_has_dropped_it(monkeypatch):
    pull(monkeypatch, [CORRUPT, CORRUPT, PULLED])
    assert process.stream.call_count == 3


@pytest.mark.parametrize(("result", "pulls"), [(CORRUPT, 6), (REFUSED, 1)])
def test_a_lasting_failure_is_reported(monkeypatch, result, pulls):
    with pytest.raises(GpufabError, match=result.out):
        pull(monkeypatch, [result] * 10)
    assert process.stream.call_count == pulls
