# dkt ... --cluster lsf.yaml
# slurm.yaml explains the options that all queues share.
jobqueue:
  lsf:
    jobs: 4
    cores: 8
    memory: 32GB
    walltime: "04:00"            # hours and minutes
    lsf-units: mb                # your site's LSF_UNIT_FOR_LIMITS

    # queue: normal
    # project: my-project
    # interface: ib0
