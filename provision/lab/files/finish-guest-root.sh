# Runs inside a new root filesystem, and turns it into what every guest starts from.
useradd --create-home --shell /bin/bash --groups sudo "$USER_NAME"

# Each guest gets its own identity from lab-setup.service.
rm -f /etc/ssh/ssh_host_* /var/lib/dbus/machine-id
: > /etc/machine-id
mkdir -p /mnt/shared /etc/systemd/system/sysinit.target.wants
ln -s ../lab-setup.service /etc/systemd/system/sysinit.target.wants/
echo '/dev/vda / ext4 defaults 0 0' > /etc/fstab

# These would only use up an emulated CPU, or run apt unasked.
for unit in \
    getty@tty1.service getty-static.service serial-getty@ttyS0.service dpkg-db-backup.timer \
    e2scrub_all.timer e2scrub_reap.service fstrim.timer apt-daily.timer apt-daily-upgrade.timer
do
    ln -sf /dev/null "/etc/systemd/system/$unit"
done

# A command that the lab starts must not die with the agent, nor the agent with a command that runs out of memory.
mkdir -p /etc/systemd/system/qemu-guest-agent.service.d
printf '[Service]\nKillMode=process\nOOMPolicy=continue\n' > /etc/systemd/system/qemu-guest-agent.service.d/lab.conf

# The initramfs that the kernel's package made has the modules for the disk of the machine that it was made on.
version=$(ls /lib/modules)
mktirfs -o "/boot/initrd.img-$version" --microcode=no --auto-modules=no \
    --include-modules=virtio_pci,virtio_blk,crc32c,ext4 "$version"

# cloud-init, once installed, must never go looking for a cloud's metadata service, nor replace the host keys.
mkdir -p /etc/cloud/cloud.cfg.d
cat > /etc/cloud/cloud.cfg.d/99_lab.cfg <<END
datasource_list: [NoCloud, None]
network: {config: disabled}
ssh_deletekeys: false
locale: false
END
