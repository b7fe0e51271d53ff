#!/bin/bash
# A Slurm cluster of two hosts in the folder $1, for as long as standard input stays open. It changes the network
# and the mounts, so it must be the first process of private network, mount and process namespaces.
#
# The controller runs here, beside a bridge. Each host has namespaces of its own, with a virtual Ethernet cable
# to that bridge, a name, process ids, /dev/shm, the folder $1/scratch and a slurmd. All else is shared.
set -euo pipefail
(($$ == 1)) || { echo "$0 must be started by unshare --net --mount --pid --fork" >&2 && exit 1; }
D=$1 CONTROLLER=$(hostname -s) NET=192.0.2 # These addresses are reserved for examples.
mkdir "$D/state" "$D/scratch"

printf '%s\n' "127.0.0.1 localhost" "$NET.1 host1" "$NET.2 host2" "$NET.254 $CONTROLLER" >"$D/hosts"
mount --bind "$D/hosts" /etc/hosts
ip link set lo up
ip link add name switch type bridge
ip addr add "$NET.254/24" dev switch
ip link set switch up

# Each host claims many cores, so that jobs which mostly wait can run side by side.
export SLURM_CONF=$D/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=ci
SlurmctldHost=$CONTROLLER($NET.254)
SlurmUser=root
AuthInfo=socket=$D/munge.sock,cred_expire=5
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/scratch/spool
TmpFS=$D/scratch
SlurmctldPidFile=$D/ctld.pid
SlurmdPidFile=$D/%n.pid
SlurmctldLogFile=$D/ctld.log
SlurmdLogFile=$D/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=3
NodeName=host[1-2] CPUs=16
PartitionName=ci Nodes=ALL Default=YES
END
mungekey -c -k "$D/key"
munged -F --socket="$D/munge.sock" --key-file="$D/key" --pid-file="$D/munge.pid" --seed-file="$D/seed" 2>"$D/munge.log" &
until [ -S "$D/munge.sock" ]; do sleep 0.1; done
slurmctld -D -c &>/dev/null &

boot() {
    hostname "host$1"
    ip link add name eth0 type veth peer name "cable$1" netns "$CABLE_END"
    nsenter --net="$CABLE_END" ip link set "cable$1" master switch up
    ip addr add "$NET.$1/24" dev eth0
    ip link set eth0 up
    ip link set lo up
    mount -t tmpfs shm /dev/shm
    mount -t tmpfs scratch "$D/scratch"
    mkdir "$D/scratch/spool" "$D/scratch/sys"
    # MPI looks in /sys for this host's interfaces. A whole new /sys would hide the cgroups from slurmd.
    mount -t sysfs sys "$D/scratch/sys"
    mount --bind "$D/scratch/sys/class/net" /sys/class/net
    mount --bind "$D/scratch/sys/devices/virtual/net" /sys/devices/virtual/net
    slurmd -D &>/dev/null &
    wait # As the first process, this shell also reaps orphans.
}
export -f boot
exec {bridge_network}</proc/self/ns/net
export D NET CABLE_END=/proc/self/fd/$bridge_network
for number in 1 2; do
    unshare --net --mount --uts --ipc --pid --fork --mount-proc bash -ec "boot $number" &
done

until [ "$(sinfo -ho '%D %T' 2>/dev/null)" = "2 idle" ]; do
    ((SECONDS < 60)) || { tail "$D"/*.log >&2 && exit 1; }
    sleep 0.2
done
echo ready
cat
