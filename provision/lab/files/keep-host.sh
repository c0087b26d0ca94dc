# Boots one host, and boots it again whenever it reboots.
#
# Runs in the bridge's network namespace and in a mount namespace of its own, so every mount and
# namespace made here disappears with its last process. containers.py sets the variables in capitals.
set -eu
cd "$FOLDER"

mount -t tmpfs tmpfs /run # hides this machine's systemd from nspawn, and takes what nspawn and ip write
mount -t overlay overlay -o lowerdir=../../root,upperdir=upper,workdir=work root

if [ ! -e installed ]; then
    echo "$NAME" > root/etc/hostname
    printf '127.0.0.1\tlocalhost\n127.0.1.1\t%s\n::1\tlocalhost ip6-localhost ip6-loopback\n' "$NAME" > root/etc/hosts
    sed -i "s|$DEFAULT_LAB_URL|$URL|" root/etc/apt/sources.list # all labs share the root filesystem
    cp machine-id root/etc/machine-id
    for type in ed25519 ecdsa; do
        rm -f "root/etc/ssh/ssh_host_${type}_key"
        ssh-keygen -q -t $type -N '' -C "root@$NAME" -f "root/etc/ssh/ssh_host_${type}_key"
    done
    # cloud-init, if it is installed later, would take its first run for the host's first boot:
    # it would replace these keys, and fail to set a locale that the host does not have.
    printf 'ssh_deletekeys: false\nlocale: false\n' > root/etc/cloud/cloud.cfg.d/99_installed.cfg
    { printf %s: "$USER_NAME"; cat "$PASSWORD_FILE"; } | chroot root chpasswd --crypt-method SHA512
    chroot --userspec="$USER_NAME:$USER_NAME" root \
        sh -c 'umask 077; mkdir -p "$0"; cat > "$0/authorized_keys"' "/home/$USER_NAME/.ssh" < "$KEY_FILE.pub"
    touch installed
fi

# nspawn mounts /sys after its --bind options, so the host's first process hides the real PCI bus.
init='
set -e
if [ ! -d /sys/bus/pci/devices ]; then mount -t tmpfs tmpfs /sys/bus; mkdir -p /sys/bus/pci/devices; fi
mount --bind /run/lab-pci /sys/bus/pci/devices
if [ -d /proc/driver ]; then mount -t tmpfs -o ro tmpfs /proc/driver; fi
if [ -n "$0" ]; then
    # A kubelet reads the kernel log, which is not for a host to see, and shares mounts with its pods.
    mknod -m 600 /dev/kmsg c 1 3
    # It also sets these, which belong to the machine underneath, unless it finds them set.
    for knob in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000
    do
        copy=$(mktemp -p /run lab-knob.XXXXXX)
        echo "${knob#*=}" > "$copy"
        mount --bind "$copy" "/proc/sys/${knob%=*}"
    done
    mount --make-rshared /
fi
if [ -n "$1" ]; then
    # This machine keeps its controllers in cgroup v1, so the host gets the same hybrid layout.
    umount -l /sys/fs/cgroup
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    cd /sys/fs/cgroup
    mkdir unified systemd $1
    mount -t cgroup2 cgroup2 unified
    mount -t cgroup -o none,name=systemd cgroup systemd
    for names in $1; do mount -t cgroup -o $names cgroup $names; done
    cd /
fi
# Nothing reads the console, so systemd would block once the lines of a few hundred units had filled it.
exec /lib/systemd/systemd --show-status=no'

boot() (
    for cgroup in $CGROUPS; do echo 0 > "$cgroup/cgroup.procs"; done
    exec env -i PATH="$PATH" \
        SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 SYSTEMD_NSPAWN_API_VFS_WRITABLE=network SYSTEMD_NSPAWN_LOCK=0 \
        systemd-nspawn --quiet --directory=root --machine="$NAME" --register=no --keep-unit \
        --console=passive --link-journal=no --resolv-conf=off --timezone=off --kill-signal=SIGRTMIN+3 \
        --network-namespace-path=/run/netns/host \
        --capability=CAP_NET_ADMIN,CAP_IPC_LOCK --system-call-filter='@keyring bpf' \
        --bind="$FOLDER/docker:/var/lib/docker" --bind="$FOLDER/containerd:/var/lib/containerd" \
        --bind="$FOLDER/pci:/run/lab-pci" --bind="$SHARED:/mnt/shared" \
        /bin/sh -c "$init" "$KUBELET" "$CONTROLLERS"
)

status=133 # what nspawn exits with when the host asks for a reboot
while [ $status = 133 ]; do
    # A new network namespace each time, so that a reboot forgets routes and firewall rules.
    ip netns add host
    ip link add "$NAME" type veth peer name eth0 address "$MAC" netns host
    ip link set "$NAME" master "$BRIDGE" up
    ip -netns host address add "$ADDRESS" dev eth0
    ip -netns host link set eth0 up
    ip -netns host link set lo up

    status=0
    boot || status=$?

    ip link delete "$NAME"
    ip netns delete host
    for cgroup in $CGROUPS; do
        find "$cgroup" -mindepth 1 -depth -type d -exec rmdir {} + || true
        # On cgroup v2 a group that hands controllers down cannot take the next nspawn process.
        if [ -e "$cgroup/cgroup.subtree_control" ]; then
            for controller in $(cat "$cgroup/cgroup.subtree_control"); do
                echo "-$controller" > "$cgroup/cgroup.subtree_control"
            done
        fi
    done
done
