"""Values that travel by their digest, as the lists of a large cluster do. Here they do so whatever their size."""

import pytest

from tests.lab.harness import BASICS

pytestmark = pytest.mark.heavy

COPIES = "/var/lib/gpufab/common"
PROGRAM = """
from provision.engine import common_values
common_values.MIN_BYTES = 0
from provision.cli.main import main
main()
"""


def bootstrap(site, *flags):
    return site.run("python", "-c", PROGRAM, "bootstrap", "--json", *flags)


def test_a_node_keeps_a_copy_except_under_check_and_never_uses_a_wrong_one(site):
    site.keep_hosts("node1", "node2")
    bootstrap(site, "--check")
    assert not site.host("node1").file(COPIES).exists
    bootstrap(site)
    assert site.sh("node1", f"ssh node2 hostname; stat -c %a {COPIES}/authorized_keys.json") == "node2\n600"
    site.sh("node1", f"sed -i s/node2/other/ {COPIES}/*")
    assert bootstrap(site).results("changed") == []
    site.configure(**BASICS)
    bootstrap(site)
    assert site.sh("node3", "ssh node1 ssh node3 hostname") == "node3"
    site.assert_settled()
    site.run("gpufab", "reset", "--yes")
    site.sh("node1", f"test ! -e {COPIES} -a ! -e /run/gpufab/agent.bin")
