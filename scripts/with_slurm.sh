#!/usr/bin/env bash
# Run a command beside a one-node Slurm on loopback, then stop the cluster.
# Needs Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail
PATH=$PATH:/usr/sbin
dir=$(mktemp -d)
chmod 755 "$dir"
daemons=()
stop() {
  scancel --user "$(id -un)" 2>/dev/null || true
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$dir"
}
trap stop EXIT

export SLURM_CONF=$dir/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$dir/munge.socket,cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=localhost Default=YES State=UP
CONF

await() {
  for _ in $(seq 120); do
    if eval "$1" 2>/dev/null; then return; fi
    sleep 0.25
  done
  tail "$dir"/*.log >&2
  exit 1
}

(umask 077 && head -c 128 /dev/urandom > "$dir/munge.key")
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" \
  --pid-file "$dir/munged.pid" --seed-file "$dir/munge.seed" &> "$dir/munged.log" &
daemons+=($!)
await '[ -S "$dir/munge.socket" ]'
slurmctld -D &> "$dir/slurmctld.log" &
daemons+=($!)
slurmd -D -N localhost &> "$dir/slurmd.log" &
daemons+=($!)
await '[ "$(sinfo --noheader --format %T)" = idle ]'
"$@"
