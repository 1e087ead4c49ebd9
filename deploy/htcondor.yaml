# dkt ... --cluster htcondor.yaml
# The pool needs a shared file system. slurm.yaml explains the options that all queues share.
jobqueue:
  htcondor:
    jobs: 4
    cores: 8
    memory: 32GB
    disk: 1GB                    # scratch of one job; dkt keeps nothing there

    # HTCondor has no standard time limit. If your pool has one, retire workers before it.
    lifetime: 230 minutes

    job-extra-directives:
      should_transfer_files: "NO"
      # "+MaxRuntime": 14400
