#!/usr/bin/env bash
# Runs a dkt command itself as a Slurm job, so that it needs no open terminal or login node:
#
#   sbatch deploy/driver.sbatch dkt classify run photos --out run --cluster deploy/slurm.yaml
#
# Compute nodes must be allowed to submit jobs. Where they are not, leave out --cluster and ask for
# a whole node (sbatch --cpus-per-task=32 --mem=128G ...): dkt then runs a worker on each core.
#
# Two minutes before its time limit, the job stops the command and queues itself again, and the
# command resumes. The dashboard's ssh command is at the top of the log.
#
#SBATCH --job-name=dkt-driver
#SBATCH --output=dkt-driver-%j.log
#SBATCH --open-mode=append
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120

# Jobs that the command submits would inherit this job's memory request.
unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU

"$@" &
driver=$!
trap 'kill $driver; wait $driver; exit 143' TERM
trap 'kill $driver; wait $driver; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait $driver
