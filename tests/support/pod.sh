#!/bin/sh
# pod.sh NAME COMMAND...: makes a container of the new namespaces that it is started in. See pods.py.
set -eu
hostname=$1
shift

echo "$hostname" >/proc/sys/kernel/hostname
mount --bind "$POD_FILES/hosts" /etc/hosts
mount --bind "$POD_FILES/$POD_NODE.boot_id" /proc/sys/kernel/random/boot_id
mount -t tmpfs tmpfs /dev/shm
if [ -n "$POD_VOLUME" ]; then
    mount -t tmpfs -o mode=755 tmpfs /mnt
    mkdir -p "$POD_VOLUME"
    mount --bind "$POD_FILES/volume" "$POD_VOLUME"
fi
if [ -n "$POD_READ_ONLY" ]; then
    cut -d' ' -f5 /proc/self/mountinfo | while read -r place; do
        case $place in
        /proc | /proc/* | /dev | /dev/* | /sys/* | "$POD_VOLUME") ;;
        *) mount -o remount,bind,ro "$place" 2>/dev/null || [ ! -w "$place" ] ;;
        esac
    done
fi
exec "$@"
