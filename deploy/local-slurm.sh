#!/usr/bin/env bash
# A real Slurm on this one machine, listening on loopback only, to try cluster runs on.
#
#   apt-get install --no-install-recommends slurm-wlm munge
#   deploy/local-slurm.sh start /tmp/slurm
#   export SLURM_CONF=/tmp/slurm/slurm.conf
#   dkt classify run ... --cluster deploy/local-slurm.yaml
#   deploy/local-slurm.sh stop /tmp/slurm
#
# All its files are in the folder given, whose path must be short and without spaces. Its daemons
# and jobs run as the user who starts it. A third argument replaces the first of its two ports.
set -euo pipefail

usage="usage: $0 start|stop FOLDER [PORT]"
action=${1:?$usage}
folder=$(realpath -m "${2:?$usage}")
port=${3:-16817}
export SLURM_CONF=$folder/slurm.conf PATH=$PATH:/usr/sbin

# Run a command until it succeeds, for two minutes at most.
await() {
    for _ in $(seq 600); do
        "$@" && return
        sleep 0.2
    done
    return 1
}

node_is_idle() { [ "$(sinfo -h -o %t 2>/dev/null)" = idle ]; }
queue_is_empty() { [ -z "$(squeue -h 2>/dev/null)" ]; }
has_ended() { ! ps -o stat= -p "$1" | grep -q '^[^Z]'; }

start() {
    if [ -e "$folder/slurmctld.pid" ]; then
        echo "$folder is in use. Run: $0 stop $folder" >&2
        exit 2
    fi
    local host user
    host=$(hostname -s)
    user=$(id -un)
    mkdir -p "$folder/state" "$folder/spool"
    cat >"$SLURM_CONF" <<EOF
ClusterName=dkt
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$user
SlurmdUser=$user
AuthInfo=socket=$folder/munge.sock
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=2
ReturnToService=2
NodeName=$host NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=debug Nodes=ALL Default=YES State=UP
EOF
    mungekey --create --force --keyfile "$folder/munge.key"
    munged --force --key-file "$folder/munge.key" --socket "$folder/munge.sock" \
        --pid-file "$folder/munged.pid" --log-file "$folder/munged.log" \
        --seed-file "$folder/munged.seed"
    slurmctld -c
    slurmd
    if ! await node_is_idle; then
        echo "Slurm did not start. Its logs are in $folder." >&2
        stop
        exit 1
    fi
    echo "export SLURM_CONF=$SLURM_CONF"
}

stop() {
    local daemon pid
    if [ -e "$folder/slurmctld.pid" ]; then
        scancel --partition=debug || true
        await queue_is_empty || true
    fi
    for daemon in slurmd slurmctld munged; do
        pid=$(cat "$folder/$daemon.pid" 2>/dev/null) || continue
        if [ "$(ps -o comm= -p "$pid")" = $daemon ]; then
            kill "$pid"
            await has_ended "$pid"
        fi
        rm -f "$folder/$daemon.pid"
    done
}

case $action in
start | stop) $action ;;
*) echo "$usage" >&2 && exit 2 ;;
esac
