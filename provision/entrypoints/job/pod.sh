#!/bin/sh
# The command of a job's container in Kubernetes: unpacks the code, installs its requirements, runs the set-up
# line, and starts pod.py.
# It needs nothing from the image but a POSIX shell and Python.
if [ -z "${BASH_VERSION-}" ] && command -v bash >/dev/null; then exec bash "$0" "$@"; fi

find_python() {
    python=$(command -v python || command -v python3) && return
    echo "gpufab: the image has no python. Use an image that has it, or put it on the PATH with --setup."
    exit 127
}

# A function, so that a script that the line sources does not take the pod's arguments for its own.
set_up() {
    case $GPUFAB_SETUP in
        *conda*) if conda=$(PATH=$PATH:/opt/conda/bin command -v conda); then eval "$("$conda" shell.posix hook)"; fi ;;
    esac
    eval "$GPUFAB_SETUP"
}

if [ -d /gpufab/code ]; then
    PATH=$PATH:/opt/conda/bin find_python
    if [ ! -f /gpufab/run/unpacked ]; then  # a restarted container has the files that the job has changed
        cat /gpufab/code/* | "$python" -W ignore -c 'import sys, tarfile
tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz").extractall("/workspace")' || exit 127
        : >/gpufab/run/unpacked
    fi
fi
if [ -f /gpufab/kit/installer.zip ]; then  # in the pod's own copy, since a build writes into the source tree
    cd /workspace || exit 127
    "$python" -u /gpufab/kit/installer.zip /gpufab/kit/install.json || exit 127
fi
if [ -n "${GPUFAB_KEEPS_WORKDIR-}" ]; then
    "$python" -u /gpufab/kit/pod_workdir.py && cd "$GPUFAB_WORKDIR" || exit 127
fi
if [ -f /gpufab/kit/activate.sh ]; then . /gpufab/kit/activate.sh; fi
cd "${GPUFAB_WORKDIR:-.}" || exit 127
if [ -n "${GPUFAB_SETUP-}" ]; then
    set_up || {
        echo "gpufab: the set-up line failed with code $?"
        exit 127
    }
fi
find_python
exec "$python" -u /gpufab/kit/pod.py "$@"
