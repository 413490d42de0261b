"""No two worlds on a node share a name in /dev/shm. The harness checks that nothing is left there."""

import pytest

from harness import FAILURE, mpis

# Open MPI 5 gives the steps of this job and of the next the same ids.
COLLIDING_JOB = 29556


def files(sh):
    place = sh.cluster.path("/dev/shm", "n1")
    return {str(path.relative_to(place)) for path in place.rglob("*") if path.is_file()}


@mpis("ompi5")
@pytest.mark.cluster(conf=[f"FirstJobId={COLLIDING_JOB}"], fresh=True)
def test_two_jobs_with_one_id_keep_their_memory_apart_and_sweep_only_their_own(sh):
    sh.env["OMPI_MCA_btl"] = "self,sm"
    first = sh.start("srun -w n1 -n2 $BIN/idle")
    sh("soon test -e started; rm started")
    of_first = files(sh)
    second = sh.start("srun -w n1 -n2 $BIN/idle")
    sh("soon test -e started")
    assert len(of_first) == 2 and [name[:6] for name in files(sh) - of_first] == ["brood-"] * 2
    sh(f"scancel {COLLIDING_JOB + 1}")
    second.wait(FAILURE)
    sh("soon eval '! ls -d /dev/shm/brood-*'", host="n1")
    assert files(sh) == of_first
    sh("scancel --me")
    first.wait(FAILURE)


# Makes a file by a name of the job's step 1, with the hashes of MPICH 5 and Open MPI 4. If it is to
# be a live world's, it then holds MPICH's claim as that world's node server would.
NAMES = """
    import fcntl, functools
    name, whole = f"brood-{os.environ['SLURM_JOB_ID']}-0@2".encode(), 2**32 - 1
    fnv = functools.reduce(lambda h, byte: (h ^ byte) * 0x1000193 & whole, name, 0x811C9DC5)
    mixed = functools.reduce(lambda h, byte: (lambda h: h ^ h >> 6)((h + byte) * 1025 & whole), name, 0) * 9 & whole
    jenkins = (mixed ^ mixed >> 11) * 32769 & whole & ~0x8000
    path = "/dev/shm/" + sys.argv[1].format(fnv=fnv, jenkins=jenkins, uid=os.getuid())
    with open(path, "w") as file:
        file.write("another's")
    if sys.argv[2:] == ["live"]:
        fcntl.lockf(os.open("/dev/shm", os.O_RDONLY), fcntl.LOCK_SH, 1, 1 << 32 | fnv)
    os.symlink(path, "planted")
    if sys.argv[2:] == ["live"]:
        await_file("end")
        os.remove(path)
"""


def after_planting(sh, name, command):
    """Runs step 1 of a job on n1, where step 0 has left a file under one of its names."""
    sh.client(NAMES)
    return sh(f"salloc -Q -w n1 -n2 bash -ec 'srun -n1 ./client {name}; {command}'")


@mpis("ompi4")
def test_a_file_of_another_launchers_world_is_neither_used_nor_removed(sh):
    sh.env["OMPI_MCA_btl"] = "self,vader"
    done = after_planting(sh, "vader_segment.n1.{uid}.{jenkins:x}.0", "srun -n2 $BIN/hello 2")
    assert (done.lines, done.err) == (["ok"], "")
    sh("cat planted; rm $(readlink planted)", host="n1").printed("another's")


@mpis("ompi4")
def test_a_world_does_not_inherit_the_private_directory_of_the_one_that_starts_it(sh):
    sh.write("show", "#!/bin/sh\necho ${OMPI_MCA_shmem_mmap_backing_file_base_dir:-usual}\n")
    done = after_planting(sh, "osc_sm.n1.{jenkins:x}.0.3", 'srun -n1 sh -c "./show; srun --overlap ./show"')
    assert [line[:15] for line in done.lines] == ["/dev/shm/brood-", "usual"]
    sh("rm $(readlink planted)", host="n1")


@mpis("mpich5")
def test_mpich_does_not_take_over_what_an_earlier_world_of_its_name_has_left(sh):
    after_planting(sh, "mpich_shm_{fnv:x}_0", "srun -n2 $BIN/hello 2").printed("ok")


@pytest.mark.parametrize(("mpi", "status"), [("mpich5", "failure"), ("mpich4", "0"), ("intel", "0")])
def test_only_a_library_that_would_share_the_file_of_a_live_world_is_refused(sh, status):
    hello = f"soon test -L planted; exits {status} srun --overlap -n2 $BIN/hello 2; touch end"
    done = after_planting(sh, "mpich_shm_{fnv:x}_0 live & :", f"{hello}; wait $!")
    if status == "failure":
        done.complained("would share /dev/shm/mpich_shm_", "run it again")
