# dkt ... --cluster sge.yaml
# For Grid Engine. slurm.yaml explains the options that all queues share.
jobqueue:
  sge:
    jobs: 4
    cores: 8
    memory: 32GB
    walltime: "04:00:00"

    # Grid Engine books nothing from `cores` and `memory`, so ask for both again, under your site's
    # names (`qconf -spl` and `qconf -sc` list them). Memory is usually counted for each slot.
    job-extra-directives: ["-pe smp 8"]
    resource-spec: m_mem_free=4G

    # queue: all.q
    # project: my-project
    # interface: ib0
