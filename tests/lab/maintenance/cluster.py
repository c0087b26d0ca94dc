"""A repository with a package that has ever newer versions, and a record of what each host has done."""

import itertools

from tests.standins.vendors import _run, _write, package

_VERSIONS = itertools.count(1)
# It waits while the test has a file `block-HOST` on shared storage. Then it restarts what a real upgrade may restart.
_POSTINST = """#!/bin/sh
[ -n "$2" ] || exit 0
echo "install $(hostname)" >> /mnt/shared/steps
while [ -e /mnt/shared/block-$(hostname) ]; do echo waiting || exit; sleep 0.2; done
systemctl try-restart ssh
if [ -e /usr/bin/dockerd ]; then systemctl try-restart docker; fi
{tail}
"""
ASKS_FOR_REBOOT = "touch /run/reboot-required; echo lab-tool >> /run/reboot-required.pkgs"
_NOTES_BOOTS = """[Service]
Type=oneshot
ExecStart=/bin/sh -c 'echo reboot %H >> /mnt/shared/steps'
[Install]
WantedBy=multi-user.target
"""


def publish(site, tail=ASKS_FOR_REBOOT):
    """Returns the new version of lab-tool. `tail` ends its postinst."""
    version, pool = f"{next(_VERSIONS)}.0", site.lab.served / "updates"
    with package(pool, "lab-tool", version, "all", {}) as tree:
        _write(tree / "DEBIAN/postinst", _POSTINST.format(tail=tail))
    _write(pool / "Packages", _run("apt-ftparchive", "packages", ".", cwd=pool))
    return version


def install_tool(site, names):
    publish(site)
    for name in names:
        source = f"deb [trusted=yes] {site.lab.url}/updates ./\n"
        site.sh(name, "cat > /etc/apt/sources.list.d/updates.list", source)
        site.sh(name, "apt-get -qq update; apt-get -qqy install lab-tool")


def note_boots(site):
    for name in site.names:
        site.sh(name, "cat > /etc/systemd/system/note-boot.service; systemctl enable note-boot", _NOTES_BOOTS)
    (site.lab.shared / "steps").touch()


def steps(site):
    """The installs and reboots since the last call."""
    path = site.lab.shared / "steps"
    lines = path.read_text().splitlines()
    path.write_text("")
    return lines


def installed(site, name):
    return site.sh(name, "dpkg-query -W -f '${db:Status-Status} ${Version}' lab-tool")


def changes(done):
    """The messages of what was changed, by node and resource."""
    return {(result["node"], result["resource"]): result["message"] for result in done.results("changed")}
