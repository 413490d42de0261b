"""What Open MPI gets from its own mpirun, and two things that hang there."""

import os
import textwrap

import pytest

from harness import CACHE, launchers, mpis

CPUS = sorted(os.sched_getaffinity(0))
every_open_mpi = mpis("ompi4", "ompi41", "ompi5")
bound = pytest.mark.cluster(cpus=len(CPUS), conf=["TaskPlugin=task/affinity"])

START = """
import os, signal, sys
from mpi4py import MPI

WORLD, PARENT = MPI.COMM_WORLD, MPI.Comm.Get_parent()
CHILD = PARENT != MPI.COMM_NULL

def spawn(count, *arguments, program=None, **keys):
    info = MPI.Info.Create()
    info.update(keys)
    command = program or [sys.executable, os.path.abspath(__file__)]
    return MPI.COMM_SELF.Spawn(command[0], [*command[1:], *arguments], count, info)

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


def program(sh, code):
    sh.write("program.py", START + textwrap.dedent(code))


def hosts(done):
    """The host of each child of spawn_keys, in the order of their ranks."""
    return [line.split()[1] for line in sorted(done.lines)]


@mpis("ompi41")
@launchers
def test_a_build_with_pmix_3_spawns_and_gets_by_direct_modex(sh):
    sh("job srun -N2 -n2 $BIN/spawn 2 2")
    lazy = {"OMPI_MCA_pmix_base_async_modex": "1", "OMPI_MCA_pmix_base_collect_data": "0"}
    sh("srun -N2 -n4 $BIN/hello 4", env=lazy).printed("ok")


@every_open_mpi
@launchers
def test_siblings_and_a_cousin_merge_and_talk(sh):
    program(
        sh,
        """
        def kept(communicator):
            made.append(communicator)
            return communicator

        def join(local, bridge, remote_leader, high):
            return kept(kept(local.Create_intercomm(0, bridge, remote_leader, 5)).Merge(high))

        role, made = sys.argv[1], [PARENT] if CHILD else []
        if role == "parent":
            first = kept(kept(spawn(2, "first", host="n1")).Merge(False))
            second = kept(kept(spawn(2, "second", host="n2")).Merge(False))
            everyone = join(first, second, 1, False)
        elif role == "second":
            above = kept(PARENT.Merge(True))
            below = kept(kept(WORLD.Spawn(sys.executable, [__file__, "cousin"], 2)).Merge(False))
            everyone = join(below, above, 0, True)
        else:
            everyone = join(kept(PARENT.Merge(True)), WORLD, 0, role == "cousin")
        assert everyone.alltoall([everyone.rank] * 7) == list(range(7))
        everyone.Barrier()
        # Open MPI 4 may hang in MPI_Finalize if communicators of several worlds are left.
        for communicator in made:
            communicator.Free()
        say("ok")
        """,
    )
    assert sh("job srun -N1 -n1 -w n1 $PY program.py parent", timeout=30).lines == ["ok"] * 7


@pytest.mark.parametrize(
    ("mpi", "library"), [("ompi4", ""), ("ompi41", ""), ("ompi5", ""), ("ompi5", "BROOD_PMIX_LIBRARY=$LIBPMIX6")]
)
@launchers
def test_a_parent_shares_a_window_with_its_children_on_the_node(sh, library):
    program(
        sh,
        """
        inter = PARENT if CHILD else spawn(2)
        everyone = inter.Merge(CHILD)
        near = everyone.Split_type(MPI.COMM_TYPE_SHARED)
        assert near.size == 3
        window = MPI.Win.Allocate_shared(1, comm=everyone)
        window.Fence()
        window.Shared_query(everyone.rank)[0][0] = 40 + everyone.rank
        window.Fence()
        say(window.Shared_query((everyone.rank + 1) % 3)[0][0])
        for each in window, near, everyone:
            each.Free()
        inter.Disconnect()
        """,
    )
    done = sh(f"unset OMPI_MCA_btl; {library} salloc -Q -N1 -n4 srun -n1 $PY program.py", timeout=30)
    assert sorted(done.lines) == ["40", "41", "42"]


@every_open_mpi
@bound
def test_a_split_by_hardware_follows_the_binding(sh):
    def count(part):
        with_part = (open(f"/sys/devices/system/cpu/cpu{cpu}/topology/{part}").read() for cpu in CPUS)  # noqa: SIM115
        return len(set(with_part))

    done = sh(f"srun -N1 -n{len(CPUS)} --cpu-bind=threads $BIN/hardware_split")
    done.printed(f"sockets {count('core_siblings')}", f"cores {count('thread_siblings')}")


@every_open_mpi
@launchers
def test_children_are_placed_as_the_info_keys_say(sh, mpi):
    sh.write("more", "n2 slots=2\n")
    wanted = {
        "4 map_by=node": ["n1", "n1", "n2", "n2"],
        "2 map_by=slot": ["n1", "n1"],
        "2 map_by=core": ["n1", "n1"],
        "2 map_by=ppr:1:node": ["n1", "n2"],
        "4 npernode=2": ["n1", "n1", "n2", "n2"],
        "2 pernode=true": ["n1", "n2"],
        "2 ppr=ppr:1:node" if mpi == "ompi5" else "2 ppr=1:node": ["n1", "n2"],
        "2 add-host=n2": ["n2", "n2"],
        "2 add-hostfile=more": ["n2", "n2"],
    }
    sh.allocate()
    seen = {keys: sorted(hosts(sh(f"srun --jobid $JOB -N1 -n1 -w n1 $BIN/spawn_keys {keys}"))) for keys in wanted}
    assert seen == wanted


@every_open_mpi
def test_a_value_that_cannot_be_honoured_is_ignored_and_shows_in_the_trace(sh):
    done = sh("BROOD_TRACE=1 job srun -N1 -n1 $BIN/spawn_keys 1 map_by=seq")
    assert len(done.lines) == 1 and "map_by=seq" in done.err.lower()


@every_open_mpi
@bound
@launchers
@pytest.mark.parametrize(("binding", "key", "width"), [("none", "hwthread", 1), ("threads", "none", len(CPUS))])
def test_bind_to_overrides_the_parents_binding(sh, binding, key, width):
    program(
        sh,
        """
        if CHILD:
            say(len(os.sched_getaffinity(0)))
        (PARENT if CHILD else spawn(1, bind_to=sys.argv[1])).Disconnect()
        """,
    )
    done = sh(f"salloc -Q -N1 --exclusive srun -n1 --cpu-bind={binding} $PY program.py {key}")
    assert done.lines == [str(width)]


@every_open_mpi
@launchers
def test_children_need_not_be_mpi_programs(sh):
    program(
        sh,
        """
        import time
        spawn(2, "-c", "touch ran-$PMI_RANK", program=["/bin/sh"], ompi_non_mpi="true")
        while os.system("test -e ran-0 -a -e ran-1 && test $(brood ps | grep -c /bin/sh) = 0"):
            time.sleep(0.05)
        say("ok")
        """,
    )
    done = sh("job srun -N1 -n1 $PY program.py")
    assert done.lines == ["ok"] and "brood:" not in done.err


@every_open_mpi
@launchers
def test_a_merged_communicator_can_be_disconnected(sh):
    program(
        sh,
        """
        inter = PARENT if CHILD else spawn(2, map_by="node")
        everyone = inter.Merge(CHILD)
        inter.Disconnect()
        everyone.Barrier()
        everyone.Disconnect()
        say("ok")
        """,
    )
    assert sh("job srun -N1 -n1 $PY program.py", timeout=30).lines == ["ok"] * 3


SERVER_AND_CLIENTS = """
    import time
    if sys.argv[1] == "server":
        port = MPI.Open_port()
        os.symlink(port, "port")
        while len([name for name in os.listdir() if name.startswith("ready")]) < 3:
            time.sleep(0.02)
        time.sleep(0.3)  # So that all clients wait at the port together.
        served = []
        for _ in range(3):
            inter = MPI.COMM_SELF.Accept(port)
            served.append(inter.recv(source=0))
            inter.send(served[-1], 0)
            inter.Disconnect()
        assert len(set(served)) == 3
    else:
        while not os.path.islink("port"):
            time.sleep(0.02)
        open(f"ready-{os.getpid()}", "w").close()
        inter = MPI.COMM_SELF.Connect(os.readlink("port"))
        inter.send(os.getpid(), 0)
        assert inter.recv(source=0) == os.getpid()
        inter.Disconnect()
    say("ok")
"""


@every_open_mpi
@pytest.mark.parametrize("clients", ["srun -n3 $PY program.py client &", "srun -N1 -n1 $PY program.py client & " * 3])
def test_several_clients_connect_to_one_port_at_once(sh, clients):
    program(sh, SERVER_AND_CLIENTS)
    done = sh(f"SLURM_OVERLAP=1 job bash -ec '{clients} srun -N1 -n1 $PY program.py server; wait'", timeout=40)
    assert done.lines == ["ok"] * 4


@every_open_mpi
def test_a_world_too_large_for_a_map_of_its_ranks_starts_and_spawns(sh):
    done = sh("export BROOD_PMIX_MAP_SIZE=1; srun -N2 -n4 $BIN/hello 4; job srun -N2 -n2 $BIN/spawn 2 2")
    assert done.lines.count("ok") == 2 and done.err == ""


@mpis("ompi4", "ompi5")
def test_openshmem_puts_a_number_into_its_neighbour(sh):
    sh.write(
        "ring.c",
        r"""
        #include <shmem.h>
        #include <stdio.h>

        static int got = -1;

        int main(void)
        {
            shmem_init();
            shmem_int_p(&got, shmem_my_pe(), (shmem_my_pe() + 1) % shmem_n_pes());
            shmem_barrier_all();
            printf("%d from %d\n", shmem_my_pe(), got);
            shmem_finalize();
        }
        """,
    )
    compiler = "oshcc" if sh.mpi == "ompi4" else f"OSHMEM_CC=cc {CACHE}/ompi5/bin/oshcc -Wl,--allow-shlib-undefined"
    # With its own hooks for memory, Debian's crashes as it ends, under oshrun too.
    sh.env |= {"UCX_TLS": "tcp,self", "OMPI_MCA_memory": "^patcher"}
    done = sh(f"{compiler} -o ring ring.c; srun -N2 -n3 ./ring; brood mpiexec -n 2 ./ring")
    assert sorted(done.lines) == ["0 from 1", "0 from 2", "1 from 0", "1 from 0", "2 from 1"]


@mpis("ompi4")
def test_a_rank_of_srun_is_told_its_command(sh):
    program(sh, 'say(*(MPI.INFO_ENV.get(key) for key in ("command", "argv", "wdir")))')
    sh.write("several", f"0 {sh.env['PY']} ../program.py %t\n1 {sh.env['PY']} ../program.py other")
    done = sh("srun -N2 $PY program.py a b; mkdir sub; cd sub; srun -n2 --multi-prog ../several")
    wanted = [f"../program.py {word} {sh.dir}/sub" for word in ("0", "other")] + [f"program.py a b {sh.dir}"] * 2
    assert sorted(done.lines) == [f"{sh.env['PY']} {line}" for line in wanted]
