#!/usr/bin/env bash
# A real Slurm on this one machine, with a login host and two nodes, to try cluster runs on.
#
#   apt-get install --no-install-recommends slurm-wlm munge iproute2 procps
#   deploy/local-slurm.sh start /tmp/slurm
#   deploy/local-slurm.sh run /tmp/slurm dkt classify run ... --cluster deploy/local-slurm.yaml
#   deploy/local-slurm.sh crash /tmp/slurm node2     # as in a power cut
#   deploy/local-slurm.sh boot /tmp/slurm node2
#   deploy/local-slurm.sh stop /tmp/slurm
#
# As root, each host gets namespaces of its own: see local-hosts.sh. Where they cannot be made, the
# nodes are two daemons on loopback, which cannot crash. `start FOLDER PORT` asks for that, on three
# ports from PORT. All files are in the folder given, whose path must be short and without spaces.
# Daemons and jobs run as the user who starts them.
set -euo pipefail

usage="usage: $0 start FOLDER [PORT], stop FOLDER, run FOLDER COMMAND..., crash|boot FOLDER NODE"
source "$(dirname "$0")/local-hosts.sh"
export SLURM_CONF=$folder/slurm.conf

run() {
    if [ -e "$folder/on-loopback" ]; then DASK_JOBQUEUE__SLURM__INTERFACE=lo exec "$@"; fi
    enter login "$@"
}

are_idle() { [ "$(run sinfo -h -o %t --nodes="$1" 2>/dev/null)" = idle ]; }
queue_is_empty() { [ -z "$(run squeue -h 2>/dev/null)" ]; }
has_ended() { ! ps -o stat= -p "$1" | grep -q '^[^Z]'; }

configure() {
    cat <<EOF
ClusterName=dkt
SlurmctldPort=$port
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$folder/munge.sock
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdSpoolDir=$folder/%n/spool
SlurmdPidFile=$folder/%n/slurmd.pid
SlurmdLogFile=$folder/%n/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory,CR_LLN
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=2
ReturnToService=2
PartitionName=debug Nodes=ALL Default=YES State=UP MaxTime=2-0
NodeName=DEFAULT CPUs=2 RealMemory=12000
EOF
    if [ -e "$folder/on-loopback" ]; then
        cat <<EOF
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=node1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((port + 1))
NodeName=node2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((port + 2))
EOF
    else
        printf '%s\n' SlurmctldHost=login "NodeName=node[1-2] Port=$((port + 1))"
    fi
}

start() {
    local port=${1:-16817}
    mkdir -p "$folder"/{state,node1/spool,node2/spool}
    if [ $# = 0 ] && can_make_hosts; then
        host_up login
    else
        echo "No network namespaces: the two nodes share this machine's name and loopback." >&2
        touch "$folder/on-loopback"
    fi
    configure >"$SLURM_CONF"
    mungekey --create --force --keyfile "$folder/munge.key"
    (run munged --force --key-file "$folder/munge.key" --socket "$folder/munge.sock" \
        --pid-file "$folder/munged.pid" --log-file "$folder/munged.log" \
        --seed-file "$folder/munged.seed")
    (run slurmctld -c)
    start_node node1
    start_node node2
    await are_idle node1,node2
}

start_node() {
    if [ -e "$folder/on-loopback" ]; then
        slurmd -N "$1"
    else
        host_up "$1"
        on "$1" slurmd -b
    fi
}

boot() {
    check_node "$@"
    is_up "$1" && return
    rm -rf "$folder/$1"/spool/*
    start_node "$1"
}

stop() {
    local daemon pid
    if [ -e "$folder/on-loopback" ]; then
        scancel --partition=debug || true
        await queue_is_empty || true
        for daemon in node1/slurmd node2/slurmd slurmctld munged; do
            pid=$(cat "$folder/$daemon.pid" 2>/dev/null) || continue
            if [ "$(ps -o comm= -p "$pid")" = "${daemon#*/}" ]; then
                kill "$pid"
                await has_ended "$pid"
            fi
        done
    fi
    hosts_down
    rm -rf "$folder"/{on-loopback,munged.pid,slurmctld.pid,munge.sock*,node[12]/{slurmd.pid,spool}}
}

main "$@"
