#!/usr/bin/env bash
# Builds a wheel that runs on any Linux with glibc 2.28 or later, checks that with auditwheel, and prints its path.
# It needs Rust and Python, and installs its other tools under target/.
#
#   mount-scripts/build-wheel.sh [DIRECTORY [MATURIN-FLAG]...]     by default into target/wheels
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$project/target}
destination=$(realpath -m -- "${1:-$target/wheels}")
policy=manylinux_2_28

tools=$target/wheel-tools
[[ -x $tools/bin/pip ]] || python3 -m venv "$tools"
"$tools/bin/pip" install -q maturin==1.16.0 ziglang==0.17.1 auditwheel==6.8.2 >&2
export PATH=$tools/bin:$PATH

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(($# > 1)) || set -- "$destination" --release
# zig links against the symbols of the older glibc.
(cd "$project" && maturin build --zig --compatibility $policy --out "$work" "${@:2}") >&2

wheel=$(echo "$work"/*.whl)
report=$(auditwheel show "$wheel" | tr '\n' ' ')
if ! [[ $report =~ platform\ tag:\ +\"manylinux_2_([0-9]+)_ ]] || ((BASH_REMATCH[1] > ${policy##*_})); then
    echo "build-wheel.sh: auditwheel does not find the wheel to be $policy: $report" >&2
    exit 1
fi
mkdir -p "$destination"
mv "$wheel" "$destination"
echo "$destination/${wheel##*/}"
