#!/busybox sh
# shellcheck shell=dash
# A guest's first process. It runs /job among the host's files, and leaves the exit status for the host.
# If a step fails, the kernel panics and QEMU exits.
set -e
/busybox mkdir /bin /proc /sys /host /changes /guest
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev

for module in /modules/*; do
    # Some are for processor features that the guest lacks. One that matters fails a mount below.
    insmod "$module" 2>/dev/null || true
done

# Every path is the same as on the host, and what the guest changes stays in its own memory.
over_9p=trans=virtio,version=9p2000.L,msize=262144
mount -t 9p -o "$over_9p,ro,cache=loose" host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /guest

mount -t tmpfs tmpfs /guest/run
mkdir /guest/run/exchange /dev/shm
mount -t 9p -o "$over_9p" exchange /guest/run/exchange
for drive in drive0 drive1; do
    until device=$(findfs "LABEL=$drive" 2>/dev/null); do sleep 0.1; done
    mkdir "/guest/run/$drive"
    mount -t ext4 "$device" "/guest/run/$drive"
done

# As later kernels have it.
ulimit -l 8192
chmod 666 /dev/fuse
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
for directory in dev proc sys; do mount -o move "/$directory" "/guest/$directory"; done
mount -t tmpfs tmpfs /guest/dev/shm
mkdir -p /guest/dev/pts
mount -t devpts devpts /guest/dev/pts
cp /busybox /job /guest/run/

# Not chroot, under which the root is no mount that a new namespace could make private.
exec switch_root /guest /run/busybox sh -c '
    /bin/sh /run/job </dev/null
    echo $? >/run/exchange/status
    /run/busybox stty -onlcr # returns once the console has sent everything
    /run/busybox reboot -f'
