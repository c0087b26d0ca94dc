"""Values that are large enough to travel by their digest, as the lists of a large cluster are."""

import pytest

pytestmark = pytest.mark.heavy

COPY = "/var/lib/gpufab/common/lines.json"


def use_lines(site, word):
    site.use_resources(f"Block('/etc/many', 'mine', common('lines', ['{word} %d' % n for n in range(9000)]))")


def test_a_node_keeps_a_copy_except_under_check_and_never_uses_a_wrong_one(site):
    use_lines(site, "old")
    site.bootstrap("--check")
    assert not site.host("node1").file(COPY).exists
    site.bootstrap()
    assert site.sh("node1", f"grep -c ^old /etc/many; stat -c %a {COPY}") == "9000\n600"
    site.sh("node1", f"sed -i s/old/bad/ {COPY}")
    site.assert_settled()
    use_lines(site, "newer")
    site.bootstrap()
    assert site.sh("node1", "grep -c ^newer /etc/many") == "9000"
    site.run("gpufab", "reset", "--yes")
    site.sh("node1", f"test ! -e {COPY} -a ! -e /run/gpufab/agent.bin")
