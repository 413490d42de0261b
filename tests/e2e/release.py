"""The version of the brood under test, and the Slurm release that it was built for."""

import os
import subprocess

_words = subprocess.check_output([f"{os.environ['BROOD_TEST_PREFIX']}/bin/brood", "--version"], text=True).split()
VERSION, SLURM = _words[1], _words[-1]
RELEASE = tuple(map(int, SLURM.split(".")))
