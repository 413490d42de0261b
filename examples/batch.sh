#!/bin/bash
#SBATCH --nodes=2 --ntasks=8 --output=batch.log
set -e
brood run python pi.py 1000000
brood run -n 1 python primes.py
