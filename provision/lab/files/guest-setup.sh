# Runs early in each boot of a guest. guests.py writes the seed folder, with the variables in capitals.
set -eu
modprobe --all virtio_net 9pnet_virtio 9p

share() {
    mkdir -p "$2"
    mount -t 9p -o trans=virtio,version=9p2000.L,msize=262144 "$1" "$2"
}
share seed /run/lab-seed
share pci /run/lab-pci
share shared /mnt/shared
cd /run/lab-seed
. ./settings

if [ ! -e /var/lib/lab-installed ]; then
    echo "$NAME" > /etc/hostname
    printf '127.0.0.1\tlocalhost\n127.0.1.1\t%s\n::1\tlocalhost ip6-localhost ip6-loopback\n' "$NAME" > /etc/hosts
    cp ssh_host_* /etc/ssh/
    echo "$USER_NAME:$PASSWORD" | chpasswd --crypt-method SHA512
    install -d -m 700 -o "$USER_NAME" -g "$USER_NAME" "/home/$USER_NAME/.ssh"
    install -m 600 -o "$USER_NAME" -g "$USER_NAME" authorized_keys "/home/$USER_NAME/.ssh/"
    touch /var/lib/lab-installed
    sync --file-system /
fi

ip address add "$ADDRESS" dev eth0
ip link set eth0 up
cd /
umount /run/lab-seed
