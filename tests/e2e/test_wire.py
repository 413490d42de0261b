"""PMI-1 and PMI-2 as they are spoken on PMI_FD."""

import re

import pytest

from harness import FAILURE


def everyone_passes(sh, code, launch="srun -N2 -n4", ranks=4):
    sh.client(code)
    done = sh(f"{launch} sh -c './client && echo ok'")
    assert (done.lines, done.err) == (["ok"] * ranks, "")


@pytest.mark.stock
def test_a_fence_shows_every_put_and_the_last_put_wins(sh, both_pmis):
    # Slurm's plugin takes no more than 1024 bytes in a PMI-1 line.
    sh.env["LONG"] = "f" * (900 if sh.cluster.config.stock else 1000)
    code = """
        pmi = connect()
        for value in ("segments=3", os.environ["LONG"]):
            pmi.put(f"key{RANK}", f"{RANK}{value}")
            pmi.fence()
            assert [pmi.get(f"key{rank}") for rank in range(SIZE)] == [f"{rank}{value}" for rank in range(SIZE)]
            pmi.fence()
        assert pmi.get("never-put") is None
        pmi.finalize()
    """
    everyone_passes(sh, code)


@pytest.mark.stock
def test_a_fence_waits_for_the_last_rank(sh, both_pmis):
    code = """
        pmi = connect()
        touch(f"entering{RANK}")
        if RANK == 3:
            for rank in range(3):
                await_file(f"entering{rank}")
            time.sleep(0.3)
            touch("last")
        pmi.fence()
        assert os.path.exists("last")
        pmi.finalize()
    """
    everyone_passes(sh, code)


def test_pmi1_advertises_limits_that_every_mpich_accepts(sh):
    code = """
        pmi = connect(1)
        maxes = pmi.must("get_maxes")
        assert (maxes["kvsname_max"], maxes["keylen_max"], maxes["vallen_max"]) == ("256", "64", "1024")
        pmi.finalize()
    """
    everyone_passes(sh, code, "srun", 1)


def test_pmi2_tells_each_rank_who_it_is_and_keeps_semicolons_and_thread_ids(sh):
    code = """
        pmi = connect(2)
        assert (pmi.welcome["rank"], pmi.welcome["size"]) == (os.environ["SLURM_PROCID"], "4")
        assert "spawner-jobid" not in pmi.welcome and "thrid" not in pmi.welcome
        assert pmi.must("kvs-put", thrid="0x7f00", key=f"key{RANK}", value="a;b c")["thrid"] == "0x7f00"
        pmi.fence()
        assert pmi.get(f"key{3 - RANK}") == "a;b c"
        assert pmi.find("info-getjobattr", key="no-such-attribute") is None
        pmi.finalize()
    """
    everyone_passes(sh, code)


def test_a_node_attribute_is_waited_for_and_stays_on_its_node(sh):
    code = """
        pmi = connect(2)
        assert pmi.find("info-getnodeattr", key="where", wait="FALSE") is None
        pmi.fence()
        if os.environ["SLURM_LOCALID"] == "0":
            time.sleep(0.2)
            pmi.must("info-putnodeattr", key="where", value=HOST)
        assert pmi.find("info-getnodeattr", key="where", wait="TRUE") == HOST
        pmi.fence()
        assert pmi.find("info-getnodeattr", key="where", wait="FALSE") == HOST
        pmi.finalize()
    """
    everyone_passes(sh, code, "srun -N2 --ntasks-per-node=2")


@pytest.mark.parametrize(
    "layout", ["-N2 -n5 -m block", "-N2 -n5 -m cyclic", "-n6 -m arbitrary -w n2,n1,n1,n2,n2,n1", "-N1 -n3 -w n2"]
)
def test_the_process_mapping_groups_the_ranks_as_the_hosts_do(sh, layout):
    sh.client("""
        pmi = connect(1 + RANK % 2)
        say(RANK, HOST, pmi.mapping())
        pmi.finalize()
    """)
    rows = sorted(line.split() for line in sh(f"job srun {layout} ./client").lines)
    hosts = [host for _, host, _ in rows]
    (mapping,) = {mapping for _, _, mapping in rows}
    blocks = [map(int, block) for block in re.findall(r"\((\d+),(\d+),(\d+)\)", mapping)]
    turn = [node for first, count, each in blocks for node in range(first, first + count) for _ in range(each)]
    nodes = (turn * len(hosts))[: len(hosts)]
    assert [nodes.index(node) for node in nodes] == [hosts.index(host) for host in hosts]
    assert set(nodes) == set(range(len(set(hosts))))


@pytest.mark.parametrize("launch, size", [("srun -n1", 1), ("srun -N2 -n5 -m cyclic", 5)])
@pytest.mark.stock
def test_the_ring_gives_each_rank_its_neighbours(sh, launch, size):
    code = """
        pmi = connect(2)
        reply = pmi.must("ring", ring_count=1, ring_left=f"from{RANK}", ring_right=f"from{RANK}")
        position = int(reply["ring-count"])
        pmi.put(f"at{position}", f"from{RANK}")
        pmi.fence()
        assert reply["ring-left"] == pmi.get(f"at{(position - 1) % SIZE}")
        assert reply["ring-right"] == pmi.get(f"at{(position + 1) % SIZE}")
        pmi.finalize()
    """
    everyone_passes(sh, code, launch, size)


def test_a_name_is_found_from_its_publication_to_its_withdrawal(sh, both_pmis):
    code = """
        pmi = connect()
        assert pmi.lookup("ocean") is None
        pmi.fence()
        assert RANK != 0 or pmi.publish("ocean", "port#1$")
        pmi.fence()
        assert RANK != 3 or not pmi.publish("ocean", "other")
        assert pmi.lookup("ocean") == "port#1$"
        pmi.fence()
        assert RANK != 0 or pmi.unpublish("ocean") and not pmi.unpublish("ocean")
        pmi.fence()
        assert pmi.lookup("ocean") is None
        pmi.finalize()
    """
    everyone_passes(sh, code)


def test_the_ranks_of_one_program_have_appnum_0_and_one_job_name(sh, both_pmis):
    sh.client("pmi = connect(); say(pmi.appnum, pmi.job); pmi.finalize()")
    first, second = (sh("srun -N2 -n3 ./client").lines for _ in range(2))
    assert len(first) == 3 and len(set(first)) == 1 and first[0].startswith("0 ")
    assert first[0] != second[0]


def test_init_may_be_repeated_with_or_without_finalize(sh, both_pmis):
    code = """
        pmi = connect()
        for session in range(4):
            pmi.put(f"key{session}-{RANK}", "here")
            pmi.fence()
            assert pmi.get(f"key{session}-{3 - RANK}") == "here"
            if session % 2:
                pmi.finalize()
            pmi.init()
        pmi.finalize()
    """
    everyone_passes(sh, code)


def test_two_programs_in_turn_use_one_rank_s_descriptor(sh):
    sh.client("pmi = connect(); pmi.fence(); pmi.finalize(); say('ok')")
    assert sh("srun -N2 -n2 sh -c 'VERSION=1 ./client && VERSION=2 ./client'").lines == ["ok"] * 4


def test_messages_may_arrive_in_pieces_or_several_at_once(sh):
    code = """
        pmi = connect(1)
        for letter in "cmd=get_appnum\\n":
            pmi.send(letter)
            time.sleep(0.002)
        pmi.send("cmd=get_maxes\\ncmd=finalize\\n")
        assert [pmi.line()["cmd"] for _ in range(3)] == ["appnum", "maxes", "finalize_ack"]
    """
    everyone_passes(sh, code, "srun", 1)


@pytest.mark.parametrize(
    "version, message, status",
    [
        (1, "cmd=abort exitcode=7\n", 7),
        (1, "cmd=abort exitcode=9 message=two words\nand a line\n", 9),
        (2, "35    cmd=abort;isworld=TRUE;msg=give up;", FAILURE),
    ],
    ids=["mpich-4.0", "mpich-4.1", "pmi2"],
)
@pytest.mark.stock
def test_an_abort_ends_the_step_with_its_code(sh, version, message, status):
    sh.client(f"""
        pmi = connect({version})
        pmi.fence()
        if RANK == 2:
            pmi.send({message!r})
        time.sleep(300)
    """)
    sh("srun -N2 -n4 ./client", sh.abort_status(status)).complained(r"rank 2\b", "abort")
