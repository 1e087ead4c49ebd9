# Hosts on one machine, for local-slurm.sh and local-sge.sh, which source this and call main.
#
# A host is a set of namespaces, kept by a sleeping process. It has a name, an address on the
# interface cluster0, no route beyond the cluster, and files of its own in $folder/scratch. The switch
# is inside the host "login", so nothing is added to the machine's own network.

action=${1:?$usage}
folder=$(realpath -m "${2:?$usage}")
shift 2
subnet=10.77.0
declare -A addresses=([login]=$subnet.1 [node1]=$subnet.11 [node2]=$subnet.12)
export PATH=$PATH:/usr/sbin

refuse() { echo "$1" >&2 && exit 2; }

# Run a command until it succeeds, for two minutes at most.
await() {
    for _ in $(seq 600); do
        "$@" && return
        sleep 0.2
    done
    return 1
}

can_make_hosts() {
    unshare --net --uts --mount sh -c 'ip link add type bridge && ip link add type veth' 2>/dev/null
}

# Print the process that keeps a host. Its title tells it from a later one with the same number.
keeper() {
    local pid
    pid=$(grep -s . "$folder/$1/pid") &&
        [ "$(ps -ww -o args= -p "$pid")" = "$folder/$1 infinity" ] && echo "$pid"
}

is_up() { keeper "$1" >/dev/null; }

# Become a command on a host, in the present folder.
enter() {
    local pid
    pid=$(keeper "$1") || refuse "$1 is not up in $folder."
    exec nsenter --target "$pid" --net --uts --mount \
        env --chdir="$PWD" TMPDIR="$folder/scratch" "${@:2}"
}

on() { (enter "$@"); }

host_up() {
    local name=$1 home=$folder/$1 other
    mkdir -p "$home/scratch" "$folder/scratch"
    for other in "${!addresses[@]}"; do
        echo "${addresses[$other]} $other"
    done >"$home/hosts"
    echo "127.0.0.1 localhost" >>"$home/hosts"
    : >"$home/resolv.conf"
    setsid unshare --net --uts --mount bash -c 'echo $$ >"$0/pid"; exec -a "$0" sleep infinity' \
        "$home" </dev/null &>/dev/null &
    await is_up "$name"
    if [ "$name" = login ]; then
        on login ip link add cluster0 address 02:00:00:00:00:01 type bridge
    else
        on login ip link add "$name" up master cluster0 type veth \
            peer name cluster0 address "02:00:00:00:00:${addresses[$name]##*.}" netns "$(keeper "$name")"
    fi
    on "$name" hostname "$name"
    on "$name" mount --bind "$home/scratch" "$folder/scratch"
    on "$name" mount --bind "$home/hosts" /etc/hosts
    [ ! -e /etc/resolv.conf ] || on "$name" mount --bind "$home/resolv.conf" /etc/resolv.conf
    on "$name" ip address add "${addresses[$name]}/24" dev cluster0
    on "$name" ip link set cluster0 up
    on "$name" ip link set lo up
}

# As when the power fails: the host falls silent first, so that no peer is told of its end.
host_down() {
    local pid others
    pid=$(keeper "$1") || return 0
    on "$1" ip link delete cluster0 || true
    while others=$(pgrep --ns "$pid" --nslist net | grep -vx "$pid"); do
        kill -KILL $others 2>/dev/null || true
        sleep 0.1
    done
    kill -KILL "$pid"
    rm -rf "$folder/$1/pid" "$folder/$1/scratch"
}

hosts_down() { for name in node1 node2 login; do host_down $name; done; }

check_node() {
    [[ ${1:-} == node[12] ]] || refuse "Name a node: node1 or node2."
    is_up login || refuse "$folder has no hosts in namespaces."
}

crash() {
    check_node "$@"
    host_down "$1"
}

main() {
    [[ $folder =~ ^[[:alnum:]/._-]+$ ]] || refuse "$folder has spaces or special characters."
    [[ $action =~ ^(start|stop|run|crash|boot)$ ]] || refuse "$usage"
    if [ "$action" = start ]; then
        [ ! -e "$folder/started" ] || refuse "$folder is in use. Run: $0 stop $folder"
        mkdir -p "$folder"
        touch "$folder/started"
        trap 'stop; rm "$folder/started"; refuse "It did not start. Its logs are in $folder."' EXIT
    fi
    if [ "$action" = stop ] && [ ! -e "$folder/started" ]; then return; fi
    "$action" "$@"
    trap - EXIT
    if [ "$action" = stop ]; then rm "$folder/started"; fi
}
