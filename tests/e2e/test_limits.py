"""What passes a limit of docs/settings.md is refused by name, and takes no great memory."""

PEAK_MEMORY = """
    def peak_megabytes(pattern):
        import subprocess
        pid = int(subprocess.check_output(["pgrep", "-of", pattern]))
        return int(next(line for line in open(f"/proc/{pid}/status") if "VmHWM" in line).split()[1]) / 1024
"""


def test_spawns_beyond_the_descriptor_limit_are_refused_until_children_end(sh):
    sh.client("""
        pmi = connect()
        started = 0
        while pmi.spawn(shell("exec flock -s gate true", n=2, host="n1:1,n2:1")):
            started += 1
        say(started)
        touch("full")
        until(lambda: pmi.spawn(shell("true")))
        pmi.finalize()
    """)
    done = sh("""
        exec 7>gate; flock 7; ulimit -n 128
        job srun -N1 -n1 ./client 7>&- &
        soon test -e full; flock -u 7; wait $!
    """)
    assert 8 <= int(done.out) < 32
    assert all("limit of 128 open files" in line for line in done.complaints)
    assert len(done.complaints) == len(set(done.complaints)) > 0


def test_requests_beyond_the_limit_fail_and_are_named_once(sh):
    sh.client(
        PEAK_MEMORY
        + """
    pmi = connect(1)
    if RANK == 0:
        pmi.send("cmd=barrier_in\\n" * (65536 + 3))
        assert all(pmi.line()["rc"] != "0" for _ in range(3))
        assert peak_megabytes("brood [n]ode") < 100
        pmi.send("cmd=abort exitcode=5\\n")
    time.sleep(300)
    """
    )
    limit, _abort = sh("srun -N1 -n2 ./client", 5).complaints
    assert "65536 requests waiting" in limit


def test_a_host_list_that_expands_beyond_the_limit_is_refused(sh):
    sh.client(
        PEAK_MEMORY
        + """
    pmi = connect()
    assert not pmi.spawn(Command("true", host="n[1-65000]," * 80 + "n1"))
    assert peak_megabytes("^srun -N1") < 100
    pmi.finalize()
    """
    )
    sh("job srun -N1 -n1 ./client").complained("limit of 500000 hosts")
