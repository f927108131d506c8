#!/usr/bin/env bash
# Runs a study as a Slurm job array: bash slurm.sh STUDY [JOBS]
# Add your partition and account to the sbatch lines. Run it again to finish what jobs left undone.
set -euo pipefail
export STUDY=$1 JOBS=${2:-16}

# Here, where there is a network: fetch the weights and list the images once.
oodlake prepare "$STUDY"

# A pre-empted job is requeued, and goes on from its last shard.
extraction=$(sbatch --parsable --array="0-$((JOBS - 1))" --requeue \
  --gpus=1 --cpus-per-task=16 --mem=32G --time=4:00:00 \
  --wrap 'HF_HUB_OFFLINE=1 oodlake extract "$STUDY" --shard "$SLURM_ARRAY_TASK_ID/$JOBS"')

# This needs no GPU. If a job failed, it names what is missing and reports nothing.
sbatch --dependency="afterany:${extraction%%;*}" --cpus-per-task=16 --mem=32G --time=2:00:00 \
  --wrap 'oodlake evaluate "$STUDY"'
