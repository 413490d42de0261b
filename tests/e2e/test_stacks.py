"""`brood stacks`, on hangs of every usual kind, and on ranks that are hard to read."""

import json
import re
import subprocess
import textwrap
from xml.etree import ElementTree

import pytest

from harness import CACHE, launchers, mpis
from harness.mpi import PYTHON, SOURCES, compiler_for

HANGS = SOURCES / "hangs"

# shows FILE COMMAND...: the command soon prints that, apart from steps, nodes and the width of columns.
SHOWS = r"""
    is_shown() { "${@:2}" 2>&1 | sed -E 's/^[0-9.]+ (ranks? \S+).*/\1/; s/(\S)  +/\1 /' >got && cmp -s got "$1"; }
    shows() { soon is_shown "$@" || diff "$1" got; }
"""

# Each hang's report. `@NAME` stands for the line of the source that is marked so.
IN_C = {
    "input": "rank 1|wait_for_input @input|main @wait|ranks 0,2|MPI_Allreduce|main @sum",
    "loop": "rank 2|iterate @loop|solve @iterate|main @solve|ranks 0-1|MPI_Allreduce|main @sum",
    "handler": "rank 0|write_log @relock|(signal)|checkpoint @raise|main @checkpoint|ranks 1-2|MPI_Allreduce|main @sum",
    "collectives": "rank 2|MPI_Barrier|main @barrier|ranks 0-1|MPI_Allreduce|main @sum",
    "receives": "rank 0|MPI_Recv|main @left|rank 1|MPI_Probe|main @right|rank 2|MPI_Allreduce|main @sum",
    "callback": "rank 1|combine @combine|MPI_Reduce_local|main @local|ranks 0,2|MPI_Allreduce|main @sum",
    "thread": "rank 2|main @join|thread hangs:|  MPI_Recv|  listen_for_work @listen|ranks 0-1|MPI_Allreduce|main @sum",
}
IN_FORTRAN = {
    "relax": "rank 1|ocean::relax @relax|model @step|main @use|ranks 0,2|MPI_Allreduce|model @sum|main @use",
    "sends": "rank 2|MPI_Allreduce|model @sum|main @use|ranks 0-1|MPI_Ssend|model @send|main @use",
    "tag": "rank 0|MPI_Recv|model @receive|main @use|ranks 1-2|MPI_Allreduce|model @sum|main @use",
}
IN_PYTHON = {
    "queue": "rank 2|next_task @queue|<module> @task|ranks 0-1|MPI_Barrier|<module> @barrier",
    "sends": "rank 2|MPI_Barrier|<module> @barrier|ranks 0-1|MPI_Ssend|exchange @send|<module> @exchange",
}


def marked_lines(source):
    lines = enumerate((HANGS / source).read_text().splitlines(), 1)
    return {mark[1]: f"{source}:{number}" for number, line in lines if (mark := re.search(r" @(\w+)( \*/)?$", line))}


def report(source, short):
    marks = marked_lines(source)
    lines = re.sub(r"@(\w+)", lambda mark: marks[mark[1]], short).split("|")
    return "".join(f"{line}\n" if line.startswith("rank") else f"  {line}\n" for line in lines)


def build(sh, source):
    """Compiles a program as users do for production, and gives the command that runs it."""
    name, language = source.split(".")
    if language == "py":
        return f"$PY {sh.write(source, (HANGS / source).read_text())}"
    flags = ["-O2", "-g", "-fomit-frame-pointer", "-pthread", *compiler_for(sh.mpi)[1:]]
    command = {
        "c": ["cc", *flags],
        "cpp": ["c++", "-O2", "-g"],
        "f90": ["gfortran", "-fstack-arrays", "-lmpifort" if "mpich" in sh.mpi else "-lmpi_mpifh", *flags],
        "rs": ["rustc", "-Cdebuginfo=line-tables-only"],
    }[language]
    subprocess.run([command[0], HANGS / source, "-o", name, *command[1:]], cwd=sh.dir, check=True)
    return f"./{name}"


def script(text):
    return textwrap.dedent(SHOWS) + textwrap.dedent(text)


@mpis("mpich5", "ompi5")
@pytest.mark.parametrize(
    ("source", "hangs"), [("hangs.c", IN_C), ("hangs.f90", IN_FORTRAN), ("hangs.py", IN_PYTHON)], ids=["c", "f90", "py"]
)
def test_each_report_starts_with_the_culprit_or_shows_both_sides(sh, source, hangs):
    """The launchers take turns, and so do a program that is the task and one behind a wrapper."""
    program = build(sh, source)
    sh.write("wrapper", '#!/bin/sh\n"$@"\nexit\n')
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    starts = ["srun -N2 -n3", "brood run -n 3 --ppn 2 ./wrapper", "srun -N2 -n3 ./wrapper", "brood run -n 3 --ppn 2"]
    for step, (name, short) in enumerate(hangs.items()):
        sh.write(name, report(source, short))
        sh(
            script(f"""
            {starts[step % 4]} {program} {name} &
            shows {name} brood stacks
            brood terminate $(brood stacks | awk 'NR == 1 {{ print $1 }}')
            exits 137 wait $!
            """)
        )


@mpis("intel")
def test_a_call_of_mpi_that_has_left_no_frame_is_named(sh):
    program = build(sh, "hangs.c")
    sh.write("receives", report("hangs.c", IN_C["receives"]))
    sh(script(f"brood run -n 3 {program} receives & shows receives brood stacks 0; kill $!; exits failure wait $!"))


@mpis("ompi5")
def test_the_options_show_more_of_a_job_that_then_ends_well(sh):
    program = build(sh, "hangs.c")
    sh.write("input", report("hangs.c", IN_C["input"]))
    sh.allocate()
    done = sh(
        script(f"""
        srun --jobid=$JOB -N2 -n3 {program} input &
        shows input brood stacks $JOB
        brood stacks $JOB.0 --json --svg tree.svg >json
        brood stacks $JOB --all >all
        exits 1 brood stacks $JOB --svg missing/tree.svg
        exits 1 brood stacks $JOB.7
        touch go
        wait $!
        exits 1 brood stacks $JOB
        """)
    )
    done.complained_in_turn("cannot write missing/tree.svg: No such file", r"step \d+\.7 has no ranks", "has no ranks")
    done.printed(f"{sh.env['JOB']}.0 rank 1 (n1)", f"{sh.env['JOB']}.0 ranks 0,2")

    odd, others = json.loads(sh.read("json"))["groups"]
    assert (odd["step"], odd["ranks"], odd["node"], others["node"]) == (f"{sh.env['JOB']}.0", [1], "n1", None)
    line = int(marked_lines("hangs.c")["input"].split(":")[1])
    frame = {"function": "wait_for_input", "file": str(HANGS / "hangs.c"), "line": line}
    assert odd["threads"][0]["frames"][0] == frame | {"object": None, "address": None}

    boxes = ElementTree.parse(sh.dir / "tree.svg").iterfind("{*}g")
    labels = [[text.text for text in box.iterfind("{*}text")] for box in boxes]
    assert [(label[0], label[-1]) for label in labels[1:]] == [
        ("main", "rank 1"),
        ("wait_for_input", "rank 1"),
        ("main", "2 ranks: 0,2"),
        ("MPI_Allreduce", "2 ranks: 0,2"),
    ]
    assert all(part in sh.read("all") for part in ("_start", "libmpi.so", "thread", "epoll_wait"))


def test_cpp_and_rust_are_named_and_so_is_a_program_that_has_been_stripped_and_removed(sh):
    build(sh, "sleeper.rs")
    (sh.dir / "sleeper").rename(sh.dir / "rust")
    build(sh, "sleeper.cpp")
    sh.write("cpp", report("sleeper.cpp", "ranks 0-1|ocean::rest(int) @rest|main @main"))
    done = sh(
        script("""
        objcopy --only-keep-debug sleeper split.debug
        objcopy --strip-all --add-gnu-debuglink=split.debug sleeper split
        objcopy --strip-debug sleeper bare
        brood run ./sleeper : ./split &
        shows cpp brood stacks 0
        kill $!; exits failure wait $!

        brood run ./rust : ./bare &
        has_both() { brood stacks 0 >got 2>&1 && grep -q sleeper::rest got && grep -q ocean got; }
        soon has_both
        rm bare
        brood stacks 0
        kill $!; exits failure wait $!
        """)
    )
    assert re.search(rf"sleeper::rest +{marked_lines('sleeper.rs')['rest']}\n", done.out)
    assert re.search(r"rank 1 .*\n  sleep\n  ocean::rest\(int\) +bare\+0x\w+\n  main +bare\+0x\w+\n", done.out)


# `make test-pythons` adds one of each version that brood reads.
PYTHONS = [PYTHON, f"{CACHE}/mpich5/bin/python", *map(str, sorted(CACHE.glob("python3.*/bin/python")))]


@pytest.mark.parametrize("python", PYTHONS, ids=lambda path: path.split("/")[-3])
def test_each_thread_of_python_shows_its_own_frames(sh, python):
    sh.write("threads.py", (HANGS / "threads.py").read_text())
    sh.write("main", report("threads.py", "ranks 0-1|wärten @main|__init__ @init|<module> @module"))
    done = sh(
        script(f"""
        brood run -n 2 {python} threads.py &
        unqualified() {{ brood stacks 0 | sed 's/Model\\.//'; }}
        shows main unqualified
        has_thread() {{ brood stacks 0 --all >got && grep -q 海 got; }}
        soon has_thread
        cat got
        kill $!; exits failure wait $!
        """)
    )
    main, thread = re.split(r"\n  thread .*:\n", done.out)[:2]
    assert "海" not in main and "wärten" not in thread
    assert re.search(rf"海 +{marked_lines('threads.py')['thread']}\n +(Thread.)?run +threading.py:", thread)


@launchers
@mpis("mpich5")
def test_a_step_comes_with_its_descendants_and_a_child_without_its_parent(sh):
    done = sh(f"""
        start_family
        steps() {{ brood stacks --json $1 | grep -oP '"step": "\\d+\\.\\K[\\d.]+' | sort -u | xargs; }}
        steps $JOB; steps $STEP; steps $JOB.{sh.first_child}
        brood suspend $JOB.{sh.first_child}
        brood stacks $JOB.{sh.first_child} >got
        grep -q main got && grep -qF '[suspended]' got
        before=$(cat child0 child1); sleep 0.3; test "$(cat child0 child1)" = "$before"
        brood resume $JOB.{sh.first_child}
        all_beat
        scancel $JOB
    """)
    assert done.lines == [f"0 {sh.first_child}"] * 2 + [sh.first_child]


def test_ranks_that_cannot_be_read_are_named_beside_those_that_speak_no_pmi(sh):
    sh.write(
        "rank",
        """
        #!/bin/bash
        case $PMI_RANK in
            0) exit ;;
            1) exec $1 private ;;
            2) exec $1 traced ;;
            3) exec $1 uninterruptible ;;
            *) timeout 600 $1 idle; exit ;;
        esac
        """,
    )
    sh.write(
        "notes",
        """
        rank 0
          [has ended]
        rank 1
          [not read: the program is setuid, or has forbidden tracing itself]
        rank 2
          [not read: it is under a debugger, gdb]
        rank 3
          [in uninterruptible sleep]
        ranks 4-5
          process hard_to_read:
        """,
    )
    sh.allocate()
    sh(
        script(r"""
        srun --jobid=$JOB -N2 -n6 ./rank $PLAIN/hard_to_read &
        notes() { brood stacks $JOB | grep -E '^[0-9]|\[|:$' | sed -E 's/, in the kernel.*/]/'; }
        shows notes notes
        brood stacks $JOB | grep -q await_go
        touch go
        wait $!
        """)
    )


def test_no_call_fails_and_no_signal_is_lost_and_a_reader_may_be_killed(sh):
    sh("""
        brood run $PLAIN/hard_to_read busy &
        has_threads() { brood stacks 0 --all >got 2>&1 && grep -q poll_once got && grep -q write_once got; }
        for _ in {1..10}; do soon has_threads; done
        touch go; wait $!; rm go

        brood run $PLAIN/hard_to_read killer &
        is_killed() { brood stacks 0 >got 2>&1 && grep -q "reader has died" got; }
        soon is_killed
        touch go; wait $!
    """)


@pytest.mark.cluster(separate_hosts=True)
def test_the_owner_may_ask_from_any_host_and_a_stranger_from_none(sh):
    sh.allocate()
    step = sh.start("srun --jobid=$JOB -N2 -n2 $PLAIN/hard_to_read idle")
    for host in ("login", "n2"):
        sh("is_read() { brood stacks $JOB >got 2>&1 && grep -q await_go got; }; soon is_read", host=host)
    done = sh("brood stacks $JOB", 1, user="stranger")
    done.complained("(?i)permission")
    assert done.out == ""
    sh("touch go")
    step.wait()
