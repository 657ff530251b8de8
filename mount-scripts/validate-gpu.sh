#!/usr/bin/env bash
# Checks every GPU route byte for byte, trains with each allocator, measures GB/s, and writes a report. It stops within
# eight minutes. It needs `spillfs` on PATH and a Python with the spillfs package ($PYTHON, or python3).
# usage: validate-gpu.sh DIRECTORY [--size MIB] [--device N] [--report FILE] [--only TEXT]
#   DIRECTORY is on the drive to test. Stores and mounts are made in it, one for each check, and removed.
# It exits with 0 if every check passed, 1 if one failed or none passed, and 3 if some were skipped.
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname -- "$(realpath -- "$0")")/validate_gpu.py" "$@"
