#!/usr/bin/env bash
# `apptainer exec` with a scratch volume at /spill. The daemon stays on the host. The image needs the spillfs package.
#
#   spillfs run --store /nvme0/spill -- apptainer-exec.sh --nv IMAGE.sif deepspeed train.py
set -euo pipefail

: "${SPILLFS_DIR:?start this script with spillfs run}"
# PYTHONPATH does what --deepspeed does. A setuid Apptainer mounts as root, which needs `spillfs run --allow-other`.
exec apptainer exec --bind "$SPILLFS_DIR:/spill" \
    --env "SPILLFS_DIR=/spill,SPILLFS_STRICT=${SPILLFS_STRICT:-0},PYTHONPATH=/spill/.spillfs" "$@"
