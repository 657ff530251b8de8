# shellcheck shell=bash
# Sourced by tests/run and tests/benchmarks/run. Installs their tools, once, outside the checkout.

export SPILLFS_TEST_CACHE=${SPILLFS_TEST_CACHE:-$HOME/.cache/spillfs-tests}
export TORCH_EXTENSIONS_DIR=$SPILLFS_TEST_CACHE/extensions DS_ACCELERATOR=cpu PYTHONDONTWRITEBYTECODE=1

# shellcheck source=mount-scripts/packages.sh
source mount-scripts/packages.sh

install_python() {
    local venv=$SPILLFS_TEST_CACHE/venv conda=$SPILLFS_TEST_CACHE/conda
    cmp -s tests/requirements.txt "$venv/requirements.txt" && return
    if command -v micromamba >/dev/null; then
        # conda-forge has torch without CUDA, which saves gigabytes.
        [[ -f $venv/pyvenv.cfg ]] || micromamba create -y -q -p "$conda" -c conda-forge python=3.11 'pytorch-cpu=2.13'
        "$conda/bin/python" -m venv --system-site-packages "$venv"
    else
        install_packages python3-venv python3-dev
        python3 -m venv "$venv"
    fi
    "$venv/bin/pip" install -q -r tests/requirements.txt
    cp tests/requirements.txt "$venv/"
}

mkdir -p "$SPILLFS_TEST_CACHE"
install_packages fuse3 gcc g++ git e2fsprogs procps util-linux-extra libaio-dev libacl1-dev man-db shellcheck \
    bindfs btrfs-progs xfsprogs strace
if [[ ! -x $SPILLFS_TEST_CACHE/tools/bin/pjdfstest || ! -x $SPILLFS_TEST_CACHE/tools/bin/fsx ]]; then
    cargo install --root "$SPILLFS_TEST_CACHE/tools" pjdfstest@0.2.2 fsx@0.3.2
fi
install_python
export PATH=$SPILLFS_TEST_CACHE/venv/bin:$PATH:/usr/sbin:/sbin

cufile=$(find "$SPILLFS_TEST_CACHE/venv/lib" -path '*/nvidia/*' -name libcufile.so.0 -print -quit)
export SPILLFS_TEST_CUFILE_DIR=${cufile%/*}
