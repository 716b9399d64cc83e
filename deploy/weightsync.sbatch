#!/bin/bash
# Runs one command on the job's first node and another on each of the others, with a daemon beside each:
#
#   sbatch --nodes=4 weightsync.sbatch 'python train.py' 'python rollouts.py'
#
# Both call weightsync.connect(). The job ends with the first command, and has its exit code. Submit it from a folder
# that all nodes share, with `weightsync` on the PATH. See docs/guides/cluster.md.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
set -euo pipefail
if [ $# -ne 2 ] || [ "$SLURM_JOB_NUM_NODES" -lt 2 ]; then
  echo 'Give two nodes or more, and two commands: that of the trainer, and that of each follower.' >&2
  exit 2
fi

# A mesh and a port of the job's own, so that jobs which share a node keep apart.
tickets=$(mktemp -d "$PWD/.weightsync-$SLURM_JOB_ID-XXXXXX")
trap 'rm -rf "$tickets"' EXIT
weightsync init "$tickets/mesh" --json >/dev/null
port=$((20000 + SLURM_JOB_ID % 10000))
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
flags=(--via "$first:$port" --listen "0.0.0.0:$port" --ephemeral --log-level warn)

# Its arguments are a command, and then the daemon's flags. The data folder is on the node's own disk.
member() {
  # Slurm signals the command and the daemon too. This shell stays, to clean up after them.
  trap : TERM
  WEIGHTSYNC_DIR=$(mktemp -d) || exit
  export WEIGHTSYNC_DIR
  weightsync run "${@:2}" &
  bash -c "$1"
  status=$?
  trap '' TERM
  kill $! 2>/dev/null
  wait
  rm -rf "$WEIGHTSYNC_DIR"
  return $status
}
export -f member

others=$((SLURM_JOB_NUM_NODES - 1))
srun --label --nodes=$others --ntasks=$others --exclude="$first" --wait=0 --kill-on-bad-exit=0 \
  bash -c 'member "$@"' - "$2" "${flags[@]}" --join-file "$tickets/mesh/reader.ticket" --min-clients 1 &
status=0
srun --nodes=1 --ntasks=1 --nodelist="$first" \
  bash -c 'member "$@"' - "$1" "${flags[@]}" --join-file "$tickets/mesh/writer.ticket" || status=$?

# This reaches the followers, and not this script. Whatever is left of them after a while goes with the job.
scancel --signal=TERM "$SLURM_JOB_ID" || true
timeout 30 tail --pid=$! -f /dev/null || true
exit $status
