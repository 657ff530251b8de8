#!/usr/bin/env bash
# Checks every GPU route byte for byte, and prints GB/s beside a read-then-copy baseline.
# It needs `spillfs` on PATH and a Python with the spillfs package ($PYTHON, or python3); torch is used if present.
# usage: validate-gpu.sh DIRECTORY [--size MIB] [--device N]
#   DIRECTORY is on the drive to test. Scratch stores and mounts are made in it, one for each route, and removed.
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname -- "$(realpath -- "$0")")/validate_gpu.py" "$@"
