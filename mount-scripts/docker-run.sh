#!/usr/bin/env bash
# `docker run` with a scratch volume at /spill. The daemon stays on the host, so the container needs no privilege.
# The image needs the spillfs package.
#
#   spillfs run --allow-other --store /nvme0/spill -- docker-run.sh --gpus all IMAGE deepspeed train.py
set -euo pipefail

: "${SPILLFS_DIR:?start this script with spillfs run --allow-other}"
# PYTHONPATH does what --deepspeed does. Docker's default limit would leave the job's buffers unlocked.
exec docker run --rm --init --ipc host --ulimit memlock=-1 --volume "$SPILLFS_DIR:/spill" \
    --env SPILLFS_DIR=/spill --env SPILLFS_STRICT --env PYTHONPATH=/spill/.spillfs "$@"
