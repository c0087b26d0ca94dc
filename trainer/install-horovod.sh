#!/bin/sh
# Install Horovod during an image build: a wheel from pip's index if one works, otherwise from source.
#
# torchrun needs no Horovod, so a failure does not fail the build. The end of the log is left in
# /etc/gpufab/horovod-failed, and no half-working Horovod stays behind.
set -u

horovod=horovod==0.28.1
failed=/etc/gpufab/horovod-failed
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# `import horovod.torch` succeeds even without its compiled library, so ask the library something.
check() {
    python -c 'import horovod.torch as hvd; assert hvd.gloo_built() or hvd.mpi_built()' && horovodrun --version
}

installed_packages() {
    dpkg-query -W -f '${db:Status-Status} ${binary:Package}\n' | sed -n 's/^installed //p' | sort
}

# CUDA's compiler, for a torch that has CUDA. NVIDIA's images name their release and keep their repository.
cuda_packages() {
    python -c 'import sys, torch; sys.exit(not torch.version.cuda)' || return 0
    if command -v nvcc >/dev/null || [ -x /usr/local/cuda/bin/nvcc ]; then return 0; fi
    if [ -z "${CUDA_VERSION:-}" ]; then
        echo "torch is built for CUDA, but the base image offers no CUDA compiler for Horovod's NCCL support." >&2
        echo "Use an nvidia/cuda base image, or a CPU build of torch." >&2
        return 1
    fi
    echo "cuda-minimal-build-$(echo "$CUDA_VERSION" | cut -d. -f1,2 | tr . -)"
}

install_horovod() (
    set -e
    check >/dev/null 2>&1 && exit
    if python -m pip install --quiet --only-binary horovod "$horovod" 2>/dev/null; then
        check && exit
        echo "The index's Horovod wheel does not work with this torch."
        python -m pip uninstall --quiet --yes horovod
    fi

    echo "Building Horovod from source."
    cuda=$(cuda_packages)
    python -m pip install --quiet setuptools wheel packaging
    python -m pip download --quiet --no-deps --no-build-isolation --no-binary horovod --dest "$work" "$horovod"
    apt-get -q update
    # shellcheck disable=SC2086
    apt-get -qq -y --no-install-recommends install make cmake $cuda
    sh "$(dirname "$0")/build-horovod.sh" "$work"/horovod-*.tar.gz "$work"
    python -m pip install --quiet "$work"/horovod-*.whl
)

installed_packages >"$work/before"
{
    install_horovod 2>&1
    echo $? >"$work/status"
} | tee "$work/log"

installed_packages | comm -13 "$work/before" - | xargs -r apt-get -qq -y purge >/dev/null
rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

# Checked after the purge, which could have taken a library that Horovod links.
if [ "$(cat "$work/status")" = 0 ] && check >>"$work/log" 2>&1; then
    rm -f "$failed"
else
    mkdir -p "$(dirname "$failed")"
    tail -n 20 "$work/log" >"$failed"
    python -m pip uninstall --quiet --yes horovod 2>/dev/null
    echo "Horovod is not installed; the reason is in $failed. torchrun still works."
fi
