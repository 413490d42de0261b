"""MPI programs start as one world, with no flag or variable."""

import pytest

from harness import mpis

EXCHANGE = """
    pmi = connect()
    for turn in range(3):
        pmi.put(f"key-{turn}-{RANK}", f"value-{turn}-{RANK}")
        pmi.fence()
        for rank in range(SIZE):
            assert pmi.get(f"key-{turn}-{rank}") == f"value-{turn}-{rank}"
    pmi.finalize()
    say("ok")
"""


@mpis("mpich5", "mpich4", "intel", "ompi4", "ompi5")
def test_ranks_on_two_nodes_form_one_world_quietly(sh):
    done = sh("srun -N2 --ntasks-per-node=2 $BIN/hello 4")
    assert (done.out, done.err) == ("ok\n", "")


@mpis("mpich40")
def test_ranks_of_mpich_4_0_form_one_world_quietly(sh):
    # Over TCP its finalize sometimes hangs, under pmi2 too, so only its abort test spans nodes.
    done = sh("UCX_TLS=sysv,self srun -N1 -n4 $BIN/hello 4")
    assert (done.out, done.err) == ("ok\n", "")


@mpis("plain", "pmix5", "pmix6")
def test_clients_of_each_libpmix_exchange_values(sh):
    sh("srun -N2 -n4 $BIN/pmix_hello 4").printed("ok")


@mpis("mpich5", "ompi5")
def test_a_cyclic_and_an_arbitrary_layout_start(sh):
    done = sh("srun -N2 -n5 -m cyclic $BIN/hello 5; job srun -n4 -m arbitrary -w n2,n1,n1,n2 $BIN/hello 4")
    assert done.lines == ["ok", "ok"]


@mpis("mpich5")
def test_groups_make_communicators_without_mpi_init(sh):
    assert sorted(sh("srun -N2 -n4 $BIN/from_group").lines) == ["0 2", "1 4", "2 2", "3 4"]


@mpis("mpich5", "ompi5")
@pytest.mark.cluster(plugstack=False)
def test_the_plugin_starts_and_spawns_without_its_plugstack_line(sh):
    sh("job srun --mpi=brood -N2 -n2 $BIN/spawn 2 2").printed("ok")


@pytest.mark.cluster(nodes=8, cpus=2)
class TestADeepTree:
    """With a fan-out of 2, eight nodes stand three levels deep."""

    def test_carries_every_value_to_every_rank(self, sh, both_pmis):
        sh.client(EXCHANGE)
        assert sh("BROOD_FANOUT=2 srun -N8 -n12 ./client").lines == ["ok"] * 12

    def test_carries_the_ring(self, sh):
        sh.client("""
            pmi = connect(2)
            reply = pmi.must("ring", ring_count=1, ring_left=RANK, ring_right=RANK)
            say(reply["ring-count"], reply["ring-left"], RANK, reply["ring-right"])
            pmi.finalize()
        """)
        ring = sorted(tuple(map(int, line.split())) for line in sh("BROOD_FANOUT=2 srun -N8 -n12 ./client").lines)
        positions, lefts, ranks, rights = zip(*ring, strict=True)
        assert positions == tuple(range(12))
        assert (lefts, rights) == (ranks[-1:] + ranks[:-1], ranks[1:] + ranks[:1])

    @mpis("mpich5", "ompi5")
    def test_starts_and_spawns(self, sh):
        sh("BROOD_FANOUT=2 salloc -Q -N8 -n16 srun -N7 -n7 $BIN/spawn 7 2").printed("ok")

    def test_reports_an_abort_from_a_leaf(self, sh):
        sh.client("""
            pmi = connect(1)
            pmi.fence()
            if RANK == SIZE - 1:
                pmi.send("cmd=abort exitcode=5\\n")
            pmi.input.read() if RANK == SIZE - 1 else pmi.fence()
        """)
        sh("BROOD_FANOUT=2 srun -N8 -n8 ./client", 5).complained(r"rank 7\b")


@pytest.mark.cluster(conf=["SrunPortRange=61000-61039"])
def test_srun_and_its_child_listen_only_within_srun_port_range(sh):
    sh.client("""
        pmi = connect()
        if CHILD:
            touch("started")
        else:
            assert pmi.spawn(Command(SELF))
        await_file("stop")
        pmi.finalize()
    """)
    done = sh("""
        srun -n1 ./client &
        soon test -e started
        ss -Hltnp | awk '/"srun"/ { sub(/.*:/, "", $4); print $4 }'
        touch stop; wait $!
    """)
    assert done.lines and all(61000 <= int(port) <= 61039 for port in done.lines)


@pytest.mark.cluster(nodes=3, separate_hosts=True)
class TestWithANetworkForSrunAndEachNode:
    @mpis("mpich5", "ompi4", "ompi5")
    def test_a_world_starts_and_spawns(self, sh):
        sh("salloc -Q -N3 -n6 srun -N2 -n2 $BIN/spawn 2 4").printed("ok")

    def test_nodes_relay_fences_for_each_other(self, sh):
        sh.client(EXCHANGE)
        assert sh("BROOD_FANOUT=2 srun -N3 -n6 ./client", host="login").lines == ["ok"] * 6
