"""What a job costs while it runs, and a tree of several levels. benches/footprint.py gives the figures."""

import pytest

from harness import mpis

PROBES = r"""
servers() { pgrep -f '/brood node$'; }
# Not private pages: those include the executable's whenever no other test has it mapped.
anonymous_kib() { awk '/^Anonymous:/ { print $2 }' /proc/$1/smaps_rollup; }
# Of brood's own threads. One of libpmix 4's wakes every two seconds.
switches() {
  {
    for pid in $(servers); do cat /proc/$pid/task/$pid/status; done
    for pid in $(pgrep -x srun); do
      grep -l ^brood /proc/$pid/task/*/comm | sed 's/comm$/status/' | xargs -r cat || true
    done
  } | awk '/^voluntary_ctxt/ { sum += $2 } END { print sum }'
}
"""


@mpis("mpich5", "ompi4")
def test_an_idle_family_wakes_nothing_not_even_for_a_silent_connection(sh):
    done = sh(
        PROBES
        + """
        start_family
        for pid in $(servers); do
          port=$(ss -Hltnp | grep "pid=$pid," | grep -oP '127.0.0.1:\\K[0-9]+')
          for one in $port; do exec {idle}<>/dev/tcp/127.0.0.1/$one; done
        done
        sleep 1; switches; sleep 2.5; switches
        touch stop; soon grep -sqx 0 status
        """
    )
    before, after = map(int, done.lines)
    assert 0 < before == after


def test_spawns_in_a_row_leave_the_hub_and_the_server_as_they_were(sh):
    sh.client("""
        pmi = connect()
        for batch in range(2):
            for _ in range(40):
                pmi.spawn(Command("true"))
            touch(f"batch{batch}")
            await_file(f"go{batch}")
        pmi.finalize()
    """)
    done = sh(
        PROBES
        + """
        srun -n1 ./client & srun=$!
        alone() { [ "$(servers | wc -l)" = 1 ] && ! grep -q "brood worker" /proc/$srun/task/*/comm; }
        for batch in 0 1; do
          until test -e batch$batch; do sleep 0.1; done
          soon alone
          for pid in $srun $(servers); do
            echo $(ls /proc/$pid/task | wc -l) $(ls /proc/$pid/fd | wc -l) $(anonymous_kib $pid)
          done
          touch go$batch
        done
        wait $srun
        """
    )
    rows = [[int(word) for word in line.split()] for line in done.lines]
    for early, late in zip(rows[:2], rows[2:], strict=True):
        assert late[:2] == early[:2]
        assert late[2] < early[2] + 512


@pytest.mark.cluster(nodes=64, cpus=1, fresh=True)
def test_sixty_four_nodes_fence_through_a_tree_of_three_levels(sh):
    sh.client("""
        pmi = connect()
        pmi.put(f"key{RANK}", f"value{RANK}")
        pmi.fence()
        assert all(pmi.get(f"key{rank}") == f"value{rank}" for rank in range(64))
        pmi.finalize()
        say("ok")
    """)
    assert sh("BROOD_FANOUT=4 srun -N64 -n64 ./client", timeout=180).lines == ["ok"] * 64
