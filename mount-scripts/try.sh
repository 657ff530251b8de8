#!/usr/bin/env bash
# Installs spillfs and PyTorch into target/try, and trains a small model whose state does not fit its memory budget.
# It needs Rust. Its arguments go to docs/examples/first_run.py.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
venv=$repository/target/try
# shellcheck source=mount-scripts/packages.sh
source "$repository/mount-scripts/packages.sh"

install_packages fuse3 gcc python3-venv
python3 -m venv "$venv"
echo "Installing PyTorch, which is a download of some gigabytes the first time." >&2
"$venv/bin/pip" install torch numpy
echo "Building spillfs, which takes a few minutes the first time." >&2
"$venv/bin/pip" install --verbose "$repository"
echo "Training. To use this installation yourself: source $venv/bin/activate" >&2
exec "$venv/bin/spillfs" run --cache 32M -- "$venv/bin/python" "$repository/docs/examples/first_run.py" "$@"
