#!/bin/bash
#SBATCH --nodes=2 --ntasks=4 --output=ensemble.log
export BROOD_OVERSUBSCRIBE=wait
for intervals in 2 4 6 8; do
  brood run -n 2 python pi.py $intervals >pi.$intervals.out &
done
wait
