"""The reports that come by themselves, and the table of ranks for parallel debuggers."""

import re

import pytest

from harness import mpis

IDLE = "$PLAIN/hard_to_read idle"


@pytest.mark.parametrize("start", ["brood run", "brood mpiexec --get-stack-traces"])
def test_a_timeout_says_where_the_ranks_were(sh, start):
    done = sh(f"{start} --timeout 2 -n 2 {IDLE}", 137)
    done.complained("--timeout")
    assert re.match(r"[\d.]+ ranks 0-1 .*\n(  \w+\n)?  await_go ", done.err), done.err
    assert done.out == ""


def test_the_stacks_are_printed_before_the_time_limit_ends_the_ranks(sh):
    """The ranks then end by themselves, as the controller takes up to half a minute to see the limit."""
    sh.allocate()
    done = sh(f"""
        scontrol update JobId=$JOB EndTime=now+10
        export SLURM_JOB_ID=$JOB
        BROOD_STACKS=1 srun --overlap -N2 -n2 {IDLE} 2>step &
        BROOD_STACKS=1 brood run -n 2 {IDLE} 2>run &
        srun --overlap -N2 -n2 {IDLE} 2>unasked &
        soon grep -q await_go step
        soon grep -q await_go run
        touch go
        for pid in $(jobs -p); do wait $pid; done
    """)
    assert (done.err, sh.read("unasked")) == ("", "")
    for name in ("step", "run"):
        assert re.match(r"brood: job \d+ is at its time limit, and its ranks are here:\n\S+ ranks 0-1", sh.read(name))


# gdb stands in for a parallel debugger. It needs no debug information for this.
TABLE = """
    set language c
    define table
      printf "state %d\\n", *(int *)&MPIR_debug_state
      set $rank = 0
      while $rank < *(int *)&MPIR_proctable_size
        set $entry = *(char ***)&MPIR_proctable + 3 * $rank++
        printf "entry %s %s %d\\n", $entry[0], $entry[1], *(int *)($entry + 2)
      end
    end
"""


@mpis("mpich5", "ompi5")
def test_a_debugger_that_starts_mpiexec_gets_the_ranks_before_they_have_initialised(sh):
    sh.write("table.gdb", TABLE)
    sh.write(
        "attach",
        """
        #!/bin/bash -e
        for pid in $(awk '/^entry/ { print $4 }' log); do
            until grep -q '^State:.T' /proc/$pid/status; do sleep 0.05; done
            echo "held $(grep -zoP '^PMI_RANK=\\K.*' /proc/$pid/environ | tr -d '\\0')"
        done
        """,
    )
    done = sh("""
        job gdb -q -nx -batch --readnever -x table.gdb -ex starti -ex 'set *(int *)&MPIR_being_debugged = 1' \\
            -ex 'break MPIR_Breakpoint' -ex continue -ex 'pipe table | tee log' -ex 'shell ./attach' -ex continue \\
            --args $PREFIX/libexec/brood/mpiexec -n 3 -ppn 2 $BIN/hello 3
    """)
    told = [re.sub(r" \d\d+$", "", line) for line in done.lines if re.match("state|entry|held|ok", line)]
    entries = [f"entry {node} {sh.program('hello')}" for node in ("n1", "n1", "n2")]
    assert told == ["state 1", *entries, "held 0", "held 1", "held 2", "ok"]
    assert "exited normally" in done.out


def test_the_table_is_filled_unasked_for_a_debugger_that_attaches_later(sh):
    """gdb is the parent here too, as Yama wants it, but does not make itself known."""
    sh.write("table.gdb", TABLE)
    done = sh("""
        gdb -q -nx -batch --readnever -x table.gdb -ex 'break MPIR_Breakpoint' -ex run -ex table \\
            -ex 'shell until test -s pid0 -a -s pid1; do sleep 0.05; done; touch go' -ex continue \\
            --args brood run -n 2 bash -c 'echo $$ >pid$PMI_RANK; until test -e go; do sleep 0.05; done'
    """)
    pids = [line.split()[-1] for line in done.lines if line.startswith("entry")]
    assert pids == [sh.read(f"pid{rank}").strip() for rank in (0, 1)]
    assert "exited normally" in done.out
