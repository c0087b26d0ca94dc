#!/bin/sh
# Runs a job's set-up line, and then its launcher, in bash if the image has it.

# A function, so that a script that the line sources does not take the launcher's arguments for its own.
set_up() {
    # `conda activate` is a shell function, which only an interactive shell has been given.
    if grep -q conda /gpufab/kit/setup.sh && conda=$(PATH=$PATH:/opt/conda/bin command -v conda); then
        eval "$("$conda" shell.posix hook)"
    fi
    . /gpufab/kit/setup.sh
}

# The cluster's proxy and pip mirror are for the set-up line, and for the ranks, which read them themselves.
# The launcher does without: horovodrun would put the proxy's password on a command line.
while IFS= read -r gpufab_line; do export "${gpufab_line?}"; done </gpufab/key/sources.env
set_up || {
    echo "gpufab: the set-up line failed with code $?"
    exit 127
}
while IFS= read -r gpufab_line; do
    gpufab_name=${gpufab_line%%=*}
    if eval "[ \"\${$gpufab_name-}\" = \"\${gpufab_line#*=}\" ]"; then unset "$gpufab_name"; fi
done </gpufab/key/sources.env

needs=$(cat /gpufab/kit/needs 2>/dev/null)
if [ -n "$needs" ] && ! command -v "$needs" >/dev/null; then
    echo "gpufab: the image has no $needs. Install it with --requirements, or use an image that has it."
    exit 127
fi
if [ -s /gpufab/kit/has-gpus ] && gpufab_python=$(command -v python || command -v python3); then
    "$gpufab_python" /gpufab/kit/start_check.py || exit
fi
# For ranks that sshd starts. See rank.py.
if [ -f /gpufab/key/id_ed25519 ]; then
    (umask 077 && cat /proc/self/environ >/gpufab/run/environment)
fi

beside=$GPUFAB_BESIDE
unset GPUFAB_BESIDE
if [ -s /gpufab/kit/can-be-entered ] && gpufab_python=$(command -v python || command -v python3); then
    "$gpufab_python" -ESB /gpufab/kit/shell_start.py &
fi
if [ -n "$beside" ]; then
    eval "sh /gpufab/kit/enter.sh $beside" &
fi
# Not with exec: the launcher would take what the set-up line left running for its own children.
sh /gpufab/kit/enter.sh "$@"
exit $?
