#!/usr/bin/env bash
# A real Grid Engine on this one machine, with a login host and two nodes. It needs root.
#
#   apt-get install --no-install-recommends gridengine-{master,exec,client} iproute2 procps
#   deploy/local-sge.sh start /tmp/sge
#   deploy/local-sge.sh run /tmp/sge dkt classify run ... --cluster FILE.yaml
#   deploy/local-sge.sh stop /tmp/sge
#
# Its daemons cannot be kept to loopback, so it runs only in the namespaces of local-hosts.sh.
set -euo pipefail

usage="usage: $0 start|stop FOLDER, run FOLDER COMMAND..., crash|boot FOLDER NODE"
source "$(dirname "$0")/local-hosts.sh"
export SGE_ROOT=$folder/sge SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445

run() { enter login "$@"; }
stop() { hosts_down && rm -rf "$SGE_ROOT"; }

answers() { on login qconf -sh &>/dev/null; }
are_up() { [ "$(on login qselect -qs u 2>/dev/null | grep -c @)" = 0 ]; }

# Change the settings that `qconf $1` prints by the sed script $3, and store them with `qconf $2`.
configure() {
    on login qconf "$1" | sed -E "$3" >"$SGE_ROOT/settings"
    on login qconf "$2" "$SGE_ROOT/settings" &>>"$folder/sge.log"
}

start() {
    local common=$SGE_ROOT/default/common shipped=/usr/share/gridengine node
    can_make_hosts || refuse "Network namespaces cannot be made here."
    mkdir -p "$common" "$SGE_ROOT"/{spooldb,qmaster/job_scripts,execd}
    ln -s /var/lib/gridengine/{bin,lib,util,utilbin} "$SGE_ROOT"
    echo login >"$common/act_qmaster"
    sed "s|/var/spool/gridengine|$SGE_ROOT|; s/sgeadmin/none/" $shipped/default-bootstrap \
        >"$common/bootstrap"
    sed -E "s|/var/spool/gridengine|$SGE_ROOT|; s/^(min_[ug]id).*/\1 0/; s|^mailer.*|mailer /bin/true|
        s/^administrator_mail.*/administrator_mail none/" $shipped/default-configuration \
        >"$SGE_ROOT/global"
    host_up login
    {
        on login $shipped/scripts/init_cluster "$SGE_ROOT" default "$SGE_ROOT/spooldb" root
        on login /usr/lib/gridengine/spooldefaults configuration "$SGE_ROOT/global"
        on login sge_qmaster
        await answers
        on login qconf -as login
        on login qconf -ah node1,node2
    } &>"$folder/sge.log"
    configure -ssconf -Msconf 's/^(schedule_interval).*/\1 0:0:1/; s/^(schedd_job_info).*/\1 true/
        s/^(job_load_adjustments).*/\1 NONE/'
    configure -sq -Aq "s/^qname.*/qname all.q/; s/^hostlist.*/hostlist node1 node2/
        s/^(load_thresholds|pe_list).*/\1 NONE/; s|^tmpdir.*|tmpdir $folder/scratch|"
    for node in node1 node2; do boot $node; done
    await are_up
}

boot() {
    check_node "$@"
    is_up "$1" && return
    host_up "$1"
    on "$1" sge_execd &>>"$folder/sge.log"
}

main "$@"
