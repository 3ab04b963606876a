#!/usr/bin/env bash
# Runs a command in a QEMU guest that has one Soft-RoCE device, rxe0, and exits with its status.
# The guest sees this machine's files read-only, and inherits the working directory, PATH, and
# the UCX_* and KVFERRY_* variables. GUEST_TIMEOUT limits the run, in seconds.
source "$(dirname "$0")/../../../scripts/common.sh"

(($# > 0)) || die "usage: guest.sh COMMAND [ARGUMENT...]"
[[ $(uname -m) == x86_64 ]] || die "the guest runs this machine's programs, which must be x86-64"
limit=${GUEST_TIMEOUT:-900}
[[ $limit =~ ^[1-9][0-9]*$ ]] || die "GUEST_TIMEOUT must be a number of seconds, not '$limit'"

here=$root/tests/support/guest
kernel=$root/build/guest/kernel
"$root/scripts/system-packages.sh" guest
[[ $kernel -nt $here/kernel.sh ]] || "$here/kernel.sh" "$kernel"

run=$(mktemp -d "$root/build/guest/run.XXXXXX")
trap 'rm -rf "$run"' EXIT

install -D "$(command -v busybox)" "$run/initramfs/bin/busybox"
install "$here/init.sh" "$run/initramfs/init"
cp -r "$kernel/modules" "$run/initramfs/modules"
{
    for name in PATH "${!UCX_@}" "${!KVFERRY_@}"; do
        printf 'export %s=%q\n' "$name" "${!name}"
    done
    printf 'cd %q && exec' "$PWD"
    printf ' %q' "$@"
} >"$run/initramfs/job"

cd "$run"
(cd initramfs && find . | cpio --create --format=newc --quiet) >initramfs.cpio
touch console status

# These make emulation faster. With ERMS memory is copied a byte at a time, LA57 lengthens every
# page walk, the HPET is a device to emulate, and code at a new address is translated again.
cpu=max,erms=off,fsrm=off,la57=off,smap=off,pku=off
tuning="mitigations=off init_on_alloc=0 tsc=reliable norandmaps"
# On a busy host the timer misses its check at boot, and the kernel panics.
tuning+=" no_timer_check"

# QEMU makes its output non-blocking; cat keeps that from the caller's terminal or pipe.
qemu_status=0
timeout --foreground --kill-after=10 "$limit" qemu-system-x86_64 \
    -accel tcg,thread=multi -cpu "$cpu" -smp 2 -m 2048 -nodefaults -nic none -display none \
    -serial file:console -serial stdio -serial file:status -no-reboot \
    -kernel "$kernel/vmlinuz" -initrd initramfs.cpio \
    -append "console=ttyS0 quiet panic=-1 $tuning" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    </dev/null | cat || qemu_status=$?

status=$(<status)
[[ $status =~ ^[0-9]+$ ]] && exit "$status"
tail -n 40 console >&2
((qemu_status != 124)) || die "the guest did not finish within GUEST_TIMEOUT, $limit s"
die "the guest stopped without reporting a status"
