# dkt ... --cluster slurm.yaml
# Every option of dask-jobqueue's SLURMCluster jobs can be given here; `jobs` and `lifetime` are dkt's.
jobqueue:
  slurm:
    jobs: 4                      # a fixed number, kept up as jobs end
    # jobs: {minimum: 1, maximum: 20}    # or as many as the work in hand can use

    cores: 8                     # of one job; it runs one single-threaded worker a core
    memory: 32GB                 # of one job, shared equally among its workers
    walltime: "04:00:00"         # workers retire shortly before, and new jobs take over

    # queue: compute             # the partition
    # account: my-project
    # interface: ib0             # a network that this machine and the compute nodes share
    # job-extra-directives: ["--constraint=avx2"]
    # log-directory: dkt-logs

    # Commands that run before the workers start.
    # job-script-prologue:
    #   - module load python
    #   - export NUMBA_CACHE_DIR=$TMPDIR/numba    # compiled code on the node's disk, not on NFS
