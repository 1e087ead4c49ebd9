# dkt ... --cluster pbs.yaml
# For PBS Pro, OpenPBS and Torque. slurm.yaml explains the options that all queues share.
jobqueue:
  pbs:
    jobs: 4
    cores: 8
    memory: 32GB
    walltime: "04:00:00"

    # queue: workq
    # account: my-project
    # interface: ib0
    # resource-spec: nodes=1:ppn=8,mem=32gb    # for Torque; the default is select=1:ncpus=8:mem=...
