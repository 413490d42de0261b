"""Parents in containers whose image holds no brood, and ranks whose uid is remapped."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import CACHE, CONF, FAILURE, mpis
from harness.mpi import SOURCES
from release import RELEASE

REMAP = "unshare -U --map-user=1234 --map-group=1234"
CRUN = "crun --rootless=true --cgroup-manager=disabled --root=/tmp/crun-%j.%s.%t"
OCI_CONF = f"""
    RunTimeRun="{CRUN} run --bundle %b task; status=$?; rm -r /tmp/crun-%j.%s.%t; exit $status"
    RunTimeKill="true"
    RunTimeDelete="true"
    RunTimeQuery="true"
    MountSpoolDir=/var/run/slurm
"""


@mpis("plain", "pmix5", "pmix6")
def test_pmix_serves_ranks_whose_uid_is_remapped_beside_others(sh):
    sh(f"srun -N2 -n4 sh -c '[ $PMI_RANK = 0 ] || remap=\"{REMAP}\"; exec $remap $BIN/pmix_hello 4'").printed("ok")


@mpis("ompi4", "ompi5")
def test_open_mpi_spawns_with_a_remapped_uid(sh):
    sh(f"BROOD_SPAWN_WRAPPER='{REMAP}' job srun -N2 -n2 {REMAP} $BIN/spawn 2 2").printed("ok")


def shared_directories(sh):
    """What a container sees of its host: the system, the MPI library and the test, but not brood."""
    library = [CACHE / sh.mpi] if (CACHE / sh.mpi).exists() else []
    return ["/usr", "/etc", str(sh.dir), str(Path(sh.env["BIN"]).parent), *map(str, library)]


@pytest.fixture
def image(sh, workspace):
    """An empty root directory, in which /opt/in-image runs its arguments."""
    root = workspace / f"{sh.dir.name}-image"
    for place in [*shared_directories(sh), "/proc", "/sys", "/dev", "/tmp", "/var/tmp", "/var/run/slurm", "/opt"]:
        (root / place.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for name in ("passwd", "group", "localtime", "hosts", "resolv.conf"):
        (root / "etc" / name).touch()
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "opt/in-image").write_text(f'#!/bin/sh\n[ ! -e {sh.env["PREFIX"]}/bin/brood ] && exec "$@"\n')
    (root / "opt/in-image").chmod(0o755)
    return root


@pytest.fixture
def spank(sh, image):
    plugin, slurm = sh.dir / "box.so", os.environ.get("SLURM_PREFIX") or "/usr"
    command = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{slurm}/include", SOURCES / "spank_box.c"]
    subprocess.run([*command, "-o", plugin], check=True)
    sh.write_conf("plugstack.conf", f"{sh.cluster.path(CONF + '/plugstack.conf').read_text()}required {plugin}\n")
    places = [*shared_directories(sh), "/proc", "/sys", "/dev", "/tmp"]
    (image / "mounts").write_text("#!/bin/sh -e\n" + "".join(f"mount --rbind {at} {image}{at}\n" for at in places))
    (image / "mounts").chmod(0o755)
    return f"--box={image}"


@pytest.fixture
def apptainer(sh, image):
    command = f"apptainer -q exec --userns --no-home --no-mount tmp -B /tmp,{','.join(shared_directories(sh))} {image}"
    sh.env |= {"PATH": f"{sh.env['PATH']}:{CACHE}/apptainer/bin", "BROOD_SPAWN_WRAPPER": command}
    return command


@pytest.fixture
def oci(sh, image):
    sh.write_conf("oci.conf", OCI_CONF)
    places = [*shared_directories(sh), "/proc", "/sys", "/dev", "/tmp"]
    uid, gid = map(int, sh("id -u; id -g").lines)
    config = {
        "ociVersion": "1.0.0",
        "process": {"user": {"uid": 0, "gid": 0}, "args": ["sh"], "env": [], "cwd": str(sh.dir)},
        "root": {"path": "rootfs"},
        "mounts": [{"destination": at, "source": at, "type": "bind", "options": ["rbind"]} for at in places],
        "linux": {
            "namespaces": [{"type": "user"}, {"type": "mount"}],
            "uidMappings": [{"containerID": 0, "hostID": uid, "size": 1}],
            "gidMappings": [{"containerID": 0, "hostID": gid, "size": 1}],
        },
    }
    bundle = sh.write("bundle/config.json", json.dumps(config)).parent
    (bundle / "rootfs").symlink_to(image)
    return f"--container={bundle}"


@pytest.fixture
def container(request, sh):
    """What to put between `srun` and a program to run that in the container."""
    sh.env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return request.getfixturevalue(request.param)


# An OCI runtime closes PMI_FD, which leaves only the ports.
keeping_descriptors = pytest.mark.parametrize("container", ["spank", "apptainer"], indirect=True)


KINDS = [("spank", "mpich5"), ("spank", "ompi5"), ("apptainer", "mpich5"), ("apptainer", "ompi4")]
# Before that, Slurm gives such a container none of a task's own variables, under any MPI plugin.
if RELEASE >= (23, 2):
    KINDS += [("oci", "ompi5"), ("oci", "mpich5")]


@pytest.mark.parametrize("container, mpi", KINDS, indirect=["container"])
def test_mpi_spawns_into_the_parent_s_kind_of_container(sh, container, image):
    shutil.copy(sh.program("spawn"), image / "opt")
    pmi = "port" if container.startswith("--container=") else "fd"
    sh(f"BROOD_PMI={pmi} job srun -N2 -n2 {container} /opt/in-image /opt/spawn 2 2").printed("ok")


@keeping_descriptors
def test_stacks_are_named_from_files_that_only_the_container_has(sh, container, image):
    shutil.copy(sh.program("hard_to_read"), image / "opt")
    shutil.copy(next(Path("/usr/lib").glob("*-linux-gnu/libc.so.6")), image / "opt")
    sh.allocate()
    sh(f"""
        srun --jobid=$JOB -N2 -n2 {container} /opt/in-image env LD_LIBRARY_PATH=/opt /opt/hard_to_read idle &
        is_read() {{ brood stacks $JOB --all >got 2>&1 && grep -q 'ranks 0-1$' got && grep -q ' usleep ' got; }}
        soon is_read
        grep -q ' await_go ' got
        touch go
        wait $!
    """)


@keeping_descriptors
def test_a_child_in_a_container_gets_its_words_directory_and_variables_unchanged(sh, container):
    sh.write("sub dir/tool", '#!/bin/sh\nprintf "[%s]" "$PWD" "$ODD" "$@"; echo; exec /opt/in-image true')
    sh.client(r"""
        pmi = connect()
        words = ["it's", "$HOME `id` \\", "", "*", "a  b"]
        assert pmi.spawn(
            Command("tool", *words, wdir="sub dir", env="ODD=';$x"),
            Command("in-image", "sub dir/tool", "second", path="/nowhere:/opt"),
        )
        pmi.finalize()
    """)
    done = sh(f"srun {container} ./client")
    first = f"[{sh.dir}/sub dir][';$x][it's][$HOME `id` \\][][*][a  b]"
    assert (sorted(done.lines), done.err) == ([first, f"[{sh.dir}][][second]"], "")


@keeping_descriptors
@pytest.mark.parametrize(
    "command, cause",
    [
        ("Command('absent')", "no such program"),
        ("Command('/etc/passwd')", "Permission denied"),
        ("Command('true', wdir='/absent')", "cannot enter wdir /absent"),
        ("Command('true', 'x' * 200_000)", "limit of 127 KiB"),
    ],
    ids=["program", "permission", "directory", "size"],
)
def test_a_bad_spawn_in_a_container_is_an_error_and_the_next_works(sh, container, command, cause):
    sh.client(f"""
        pmi = connect()
        assert not pmi.spawn({command})
        assert pmi.spawn(Command("/opt/in-image", "echo", "ok"))
        pmi.finalize()
    """)
    done = sh(f"srun {container} ./client")
    done.printed("ok")
    done.complained(cause)


SPAWN_IN_IMAGE = "pmi = connect(); sys.exit(not pmi.spawn(Command('/opt/in-image', 'true')))"


def test_a_spawn_without_its_wrapper_is_told_of_the_setting(sh, apptainer):
    sh.client(SPAWN_IN_IMAGE)
    sh(f"BROOD_SPAWN_WRAPPER=none srun {apptainer} ./client", FAILURE).complained("BROOD_SPAWN_WRAPPER")


@pytest.mark.parametrize(
    "wrapper, cause",
    [("absent exec", "SpawnWrapper's absent is not on"), ("false", "status 1 before it could run"), ("'a", "quotes")],
)
def test_a_wrapper_that_does_not_work_is_named(sh, wrapper, cause):
    sh.client(SPAWN_IN_IMAGE)
    sh("srun ./client", FAILURE, env={"BROOD_SPAWN_WRAPPER": wrapper}).complained(cause)
