#!/bin/sh
# The first process of the node's namespaces, in the cluster's folder. It lives until its input ends.
set -eu

hostname node
printf '127.0.0.1 localhost\n10.78.0.1 node\n' >hosts
mount --bind hosts /etc/hosts
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done

# The kubelet rewrites these, which are the whole machine's. It gets copies.
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    copy=/run/$(basename $setting)
    cat /proc/sys/$setting >"$copy"
    mount --bind "$copy" /proc/sys/$setting
done

# Mounted again, so that their root is this namespace's.
grep -E '^\S+ /sys/fs/cgroup\S* cgroup2? ' /proc/mounts >/run/cgroups
while read -r _ folder kind options _; do
    umount "$folder"
    mount -t "$kind" -o "$options" none "$folder"
done </run/cgroups
mount --make-rshared /

ip link set lo up
ip link add cni0 type bridge
ip link set cni0 address 02:00:00:00:00:01 up
ip address add 10.78.0.1/24 dev cni0

echo
cat
# Not the last command, so that this shell stays to reap orphans.
true
