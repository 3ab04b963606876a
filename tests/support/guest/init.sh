#!/bin/busybox sh
# The guest's first process: it prepares rxe0 and runs /job inside the host's file system.
# If a step fails the kernel panics, QEMU exits, and no status has been written.
set -e
/bin/busybox --install -s /bin
export PATH=/bin:/usr/bin:/sbin:/usr/sbin

for module in /modules/*; do
    insmod "$module"
done

mkdir /host
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
mount -t tmpfs run /host/run
ln -s /proc/self/fd /host/dev/fd

# rxe loops packets to its own address back above d0, so only its hw_counters see them.
chroot /host bash -ec '
    ip link set lo up
    ip link add d0 mtu 9000 type dummy # room for the largest RDMA MTU
    ip address add 10.9.0.1/24 dev d0
    ip link set d0 up
    rdma link add rxe0 type rxe netdev d0'

# ttyS1 carries the job's output and ttyS2 its status, apart from the kernel's messages.
exec 3>/host/dev/ttyS1 4>/host/dev/ttyS2
stty raw <&3
stty raw <&4
ulimit -l unlimited
cp /job /host/run/job
status=0
TMPDIR=/run chroot /host bash /run/job </host/dev/null >&3 2>&3 3>&- 4>&- || status=$?
echo "$status" >&4

# Setting a terminal's mode waits until its output has left.
stty raw <&3
stty raw <&4
poweroff -f
