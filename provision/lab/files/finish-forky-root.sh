# Runs inside a new forky root filesystem, and puts sudo-rs and uutils first on PATH, as Ubuntu 26.04 has them.
ln -s /usr/bin/sudo-rs /usr/local/bin/sudo
ln -s /usr/bin/visudo-rs /usr/local/sbin/visudo
for program in /usr/lib/cargo/bin/coreutils/*; do
    name=${program##*/}
    # uutils also has programs such as kill and hostname, which Ubuntu takes from other packages.
    if dpkg-query --listfiles coreutils | grep --quiet --fixed-strings --line-regexp "/usr/bin/$name"; then
        ln -s "$program" "/usr/local/bin/$name"
    fi
done
sed -i '/^Defaults.*secure_path=/s|="|="/usr/local/sbin:/usr/local/bin:|' /etc/sudoers
