#!/bin/bash
# A one-node Slurm in the folder $1, for as long as standard input stays open. Its daemons would listen on
# every address, so it must be started in private network, mount and process namespaces.
set -euo pipefail
D=$1 H=$(hostname -s)
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
mount -t tmpfs shm /dev/shm
mkdir "$D/state" "$D/spool"
export SLURM_CONF=$D/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=ci
SlurmctldHost=$H(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$D/munge.sock,cred_expire=5
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool
SlurmctldPidFile=$D/ctld.pid
SlurmdPidFile=$D/d.pid
SlurmctldLogFile=$D/ctld.log
SlurmdLogFile=$D/d.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=3
NodeName=$H NodeAddr=127.0.0.1 CPUs=2
PartitionName=ci Nodes=ALL Default=YES
END
mungekey -c -k "$D/key"
munged -F --socket="$D/munge.sock" --key-file="$D/key" --pid-file="$D/munge.pid" --seed-file="$D/seed" 2>"$D/munge.log" &
until [ -S "$D/munge.sock" ]; do sleep 0.1; done
slurmctld -D -c &>/dev/null &
slurmd -D &>/dev/null &
until [ "$(sinfo -ho %T 2>/dev/null)" = idle ]; do sleep 0.2; done
echo ready
cat
