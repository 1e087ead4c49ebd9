# A small job on each node of local-slurm.sh.
jobqueue:
  slurm:
    jobs: 2
    cores: 1
    memory: 3GB
    walltime: "01:00:00"
