"""Signed repositories of stand-in driver packages, laid out and named like NVIDIA's for Debian 12 and RHEL 9."""

import os
import re
import shutil
from dataclasses import dataclass

from tests.standins import rhel
from tests.standins.gpus import FILES
from tests.standins.vendors import _run, _sign, _signing_key, _write, package

# The newest of branch 580 has no fabric manager, as happens when NVIDIA releases a driver for desktops only.
OLD, WHOLE, NO_FABRIC, NEWEST = VERSIONS = ("570.195.03", "580.95.05", "580.105.08", "595.71.05")
HEADERS = f"linux-headers-{os.uname().release}"

_BUILD = """#!/bin/sh
for kernel in /lib/modules/*/build; do
    if [ -d "$kernel" ]; then install -D /usr/src/nvidia/nvidia.ko "${kernel%/*}/updates/dkms/nvidia.ko"; fi
done
"""
_UNBUILD = "#!/bin/sh\nrm -f /lib/modules/*/updates/dkms/nvidia.ko\n"
_FABRIC_UNIT = """[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/bin/nv-fabricmanager

[Install]
WantedBy=multi-user.target
"""
_KMOD = {
    "usr/sbin/modinfo": '#!/bin/sh\ntail -1 "/lib/modules/$2/updates/dkms/$5.ko"\n',
    "usr/sbin/modprobe": '#!/bin/sh\necho "$1" >> /run/nvidia-standin/others\n',
    "usr/sbin/lsmod": "#!/bin/sh\nsed 's/$/ 1/' /run/nvidia-standin/others\n",
}


@dataclass(frozen=True)
class DriverRepository:
    url: str
    fingerprint: str

    @property
    def settings(self):
        return {"driver_url": self.url, "driver_key_fingerprint": self.fingerprint}


def driver_repository(lab):
    """Build it in `lab.served`, with stand-ins too for what the distribution would supply: DKMS, kmod and headers."""
    architecture = _run("dpkg", "--print-architecture").strip()
    pool = lab.served / "cuda" / "debian12" / {"amd64": "x86_64", "arm64": "sbsa"}[architecture]
    others = {
        "kmod": ({}, _KMOD),
        "dkms": ({"Depends": "kmod"}, {}),
        HEADERS: ({}, {f"usr/lib/modules/{os.uname().release}/build/Makefile": ""}),
        "nvlsm": ({}, {"opt/nvidia/nvlsm/sbin/nvlsm": ""}),
        "infiniband-diags": ({}, {}),
        "their-tool": ({"Depends": "libnvidia-ml1 (<< 580)"}, {}),
    }
    for version, packages in [("99", others), *((version, _driver(version)) for version in VERSIONS)]:
        for name, (relations, files) in packages.items():
            with package(pool, name, f"{version}-1", architecture, relations) as tree:
                for path, text in files.items():
                    _write(tree / path, text)
    _write(pool / "Packages", _run("apt-ftparchive", "packages", ".", cwd=pool))
    with _signing_key() as gpg:
        _sign(pool, gpg, Origin="NVIDIA", Label="NVIDIA CUDA")
        _write(pool / "3bf863cc.pub", gpg("--armor", "--export"))
        fingerprint = re.search(r"^fpr:+(\w+):", gpg("--list-keys", "--with-colons"), re.MULTILINE)[1]
    return DriverRepository(f"{lab.url}/cuda", fingerprint)


def rpm_driver_repository(site, name, fingerprint):
    """Built on a host where `rhel.rpm_repositories` has run, and signed with its key."""
    kernel, arch = os.uname().release, os.uname().machine
    folder = f"/mnt/shared/cuda/rhel9/{'sbsa' if arch == 'aarch64' else arch}"

    def package(package, version, head="", files=None, tail=""):
        for path, text in (files or {}).items():
            if not path.startswith("DEBIAN"):
                site.sh(name, f"install -D /dev/stdin /tmp/tree/{path}", text)
        site.sh(
            name, f"set -- {folder}\n{rhel._BUILD}", rhel._SPEC.format(name=package, version=version, head=head) + tail
        )

    package("python3-dnf-plugin-versionlock", "1")
    package("gcc-c++", "1")
    package("dkms", "1", files=_KMOD)
    package(
        "headers", "1", f"Provides: kernel-devel-matched-{kernel}", {f"usr/lib/modules/{kernel}/build/Makefile": ""}
    )
    scripts = f"%posttrans\n{_BUILD}\n%preun\n{_UNBUILD}"
    for version in (WHOLE, NO_FABRIC, NEWEST):
        files = {part: content for part, (_, content) in _driver(version).items()}
        package("libnvidia-ml", version, "Epoch: 3", files["libnvidia-ml1"])
        needs = f"Epoch: 3\nRequires: libnvidia-ml = 3:{version}"
        package("nvidia-driver-cuda", version, needs, files["nvidia-driver-cuda"])
        for own, rival, like in (("open", "latest", "-open"), ("latest", "open", "")):
            head = f"Epoch: 3\nRequires: dkms\nConflicts: kmod-nvidia-{rival}-dkms"
            package(f"kmod-nvidia-{own}-dkms", version, head, files[f"nvidia-kernel{like}-dkms"], scripts)
        if "nvidia-fabricmanager" in files:
            package("nvidia-fabricmanager", version, files=files["nvidia-fabricmanager"])
    site.sh(name, f"rpmsign -D '_gpg_name {fingerprint}' -D '__gpg /usr/bin/gpg' --addsign {folder}/*.rpm")
    site.sh(name, f"createrepo_c -q {folder}; gpg --armor --export > {folder}/D42D0685.pub")
    shutil.copytree(site.lab.shared / "cuda", site.lab.served / "cuda", dirs_exist_ok=True)
    return DriverRepository(f"{site.lab.url}/cuda", fingerprint)


def _driver(version):
    """Dependencies say "or later", as NVIDIA's do: only a pin keeps apt from mixing versions."""

    def modules(licence, rival):
        files = {"usr/src/nvidia/nvidia.ko": f"{version}\n{licence}\n", "DEBIAN/postinst": _BUILD}
        return {"Depends": "dkms", "Conflicts": rival}, {**files, "DEBIAN/prerm": _UNBUILD}

    packages = {
        "libnvidia-ml1": ({}, {f"usr/lib/libnvidia-ml.so.{version}": ""}),
        "nvidia-driver-cuda": (
            {"Depends": f"libnvidia-ml1 (>= {version})"},
            {"usr/bin/nvidia-smi": (FILES / "nvidia-smi").read_text()},
        ),
        "nvidia-kernel-open-dkms": modules("Dual MIT/GPL", "nvidia-kernel-dkms"),
        "nvidia-kernel-dkms": modules("NVIDIA", "nvidia-kernel-open-dkms"),
    }
    manager = {
        "usr/bin/nv-fabricmanager": (FILES / "nv-fabricmanager").read_text().replace("@VERSION@", version),
        "usr/lib/systemd/system/nvidia-fabricmanager.service": _FABRIC_UNIT,
    }
    if version != NO_FABRIC:
        packages["nvidia-fabricmanager-570" if version == OLD else "nvidia-fabricmanager"] = ({}, manager)
    return packages
