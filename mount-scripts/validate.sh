#!/usr/bin/env bash
# Checks a live spillfs mount with ordinary tools. It works in a directory of its own, about 200 MiB, and removes it.
# usage: validate.sh MOUNTPOINT
set -uo pipefail

if (($# != 1)) || ! grep -qs '"engine"' "$1/.spillfs/stats"; then
    echo "usage: validate.sh MOUNTPOINT, where a spillfs daemon is serving MOUNTPOINT" >&2
    exit 2
fi
mountpoint=$(realpath -- "$1")
reference=$(mktemp -d) || exit 2
trap 'cd / && rm -rf -- "$reference" "${work:-}"' EXIT
work=$(mktemp -d "$mountpoint/validate.XXXXXX") && cd "$work" || exit 2
data=$reference/data
head -c $((32 * 1024 * 1024 + 123)) /dev/urandom >"$data"

# Makes the next read come from the drives.
evict() {
    sync -- "$1"
    echo "evict ${work##*/}/$1" >"$mountpoint/.spillfs/control"
    sleep 0.2
}

a_copy_reads_back_from_the_drives() {
    cp "$data" copy
    evict copy
    cmp "$data" copy
}

direct_and_buffered_access_agree() {
    dd if="$data" of=direct bs=1M oflag=direct
    evict direct
    cmp "$data" direct
    dd if=direct bs=1M iflag=direct | cmp "$data"
}

unaligned_writes_appends_and_truncation_are_exact() {
    for file in edited "$reference/edited"; do
        cp "$data" "$file"
        dd if="$data" of="$file" bs=1001 seek=777 count=3000 conv=notrunc
        truncate -s 20000001 "$file"
        echo tail >>"$file"
        truncate -s 25M "$file"
    done
    evict edited
    cmp edited "$reference/edited"
}

parallel_writers_do_not_mix() {
    for part in 0 1 2 3 4; do
        dd if="$data" of=parallel bs=1000003 skip=$((part * 7)) seek=$((part * 7)) count=7 conv=notrunc &
    done
    wait
    evict parallel
    cmp "$data" parallel
}

holes_take_no_space() {
    truncate -s 1G sparse
    (($(stat -c %b sparse) < 2048))
    cmp -n 1048576 -i 500M:0 sparse /dev/zero
}

renames_and_links_keep_the_data() {
    mkdir -p a/b
    echo one >a/b/first
    ln a/b/first hard
    mv a c
    ln -s c/b/first soft
    [[ $(cat hard soft) == $'one\none' && $(stat -c %h hard) == 2 ]]
}

an_unlinked_file_stays_readable() {
    echo kept >doomed
    exec 3<doomed
    rm doomed
    [[ $(cat <&3) == kept ]]
}

modes_and_times_stick() {
    echo x >marked
    chmod 640 marked
    touch -d @1000000000 marked
    [[ $(stat -c '%a %Y' marked) == '640 1000000000' ]]
}

locks_exclude() {
    flock lock bash -c '! flock -n lock true'
}

nothing_has_been_lost() {
    grep '"lost_bytes": 0,' "$mountpoint/.spillfs/stats"
}

passed=0 failed=0
for check in a_copy_reads_back_from_the_drives direct_and_buffered_access_agree \
    unaligned_writes_appends_and_truncation_are_exact parallel_writers_do_not_mix holes_take_no_space \
    renames_and_links_keep_the_data an_unlinked_file_stays_readable modes_and_times_stick locks_exclude \
    nothing_has_been_lost; do
    # Not as the condition itself, where bash would ignore `set -e`.
    output=$(
        set -e
        "$check" 2>&1
    )
    status=$?
    if ((status == 0)); then
        echo "ok      ${check//_/ }"
        passed=$((passed + 1))
    else
        printf 'FAILED  %s\n%s\n' "${check//_/ }" "$output"
        failed=$((failed + 1))
    fi
done
echo "$passed passed, $failed failed"
((failed == 0))
