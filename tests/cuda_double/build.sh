#!/bin/sh
# Builds the CUDA and cuFile double, which double.h describes.
set -eu

out=${1:?usage: build.sh OUTDIR}
here=$(dirname "$0")

library() {
    path=$1
    shift
    mkdir -p "$(dirname "$path")"
    gcc -std=gnu11 -O1 -g -Wall -Wextra -shared -fPIC -pthread -Wl,-soname,"$(basename "$path")" -o "$path" "$@"
}

library "$out/cuda/libcuda.so.1" "$here/controls.c" "$here/context.c" "$here/memory.c" "$here/streams.c" \
    "$here/copies.c"
library "$out/cufile/libcufile.so.0" "$here/cufile.c" "$out/cuda/libcuda.so.1"
library "$out/proc_modules.so" "$here/proc_modules.c" -ldl
