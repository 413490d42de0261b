"""A step whose hub runs within it, as under `srun --async`, where Slurm kills by cgroup."""

import subprocess
import tempfile
from pathlib import Path

from harness import CACHE
from harness.mpi import SOURCES


def test_the_hub_outlasts_its_node_s_tasks_and_a_cancel_ends_it_with_its_children(sh):
    with tempfile.TemporaryDirectory(dir=CACHE) as place:
        Path(place).chmod(0o755)
        compiler = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", SOURCES / "launch_as_root.c"]
        subprocess.run([*compiler, "-o", f"{place}/root.so"], check=True)
        done = sh(f"""
            job=$(salloc -N2 -n4 --no-shell 2>&1 | grep -oP 'Granted job allocation \\K\\d+')
            launch() {{ as_admin env OWNER=daemon LD_PRELOAD={place}/root.so srun --jobid=$job -N2 -n2 rank "$@"; }}
            launch 'only 1 spawn 1' 'touch child; await go; fence; echo through' &
            until [ -e child ]; do sleep 1; done; soon exits 1 pgrep -f '^/bin/bash [^ ]*rank only' >/dev/null
            touch go; wait $!
            rm child
            launch 'only 1 spawn 1' 'touch child; exec sleep 600' &
            until [ -e child ]; do sleep 1; done
            scancel $job.2; wait $! || true
            soon exits 1 pgrep -fx 'sleep 600' >/dev/null
            scancel $job
        """)
    assert done.lines == ["through"]
