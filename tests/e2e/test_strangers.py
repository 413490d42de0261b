"""A second user who knows every port of a step gets nothing, and the job runs on."""

import re

import pytest

pytestmark = pytest.mark.root

# Says what a port does with a visitor: "closed" at once, or "kept" for it to speak.
VISIT = """
    #!/usr/bin/python3 -IS
    import socket, sys
    with socket.create_connection(("127.0.0.1", int(sys.argv[1])), timeout=float(sys.argv[2])) as port:
        try:
            port.sendall(bytes.fromhex(sys.argv[3]))
            print("answered" if port.recv(1) else "closed")
        except ConnectionError:
            print("closed")
        except TimeoutError:
            print("kept")
"""
# Asks a hub for its key as the command line would, were it not to check the job's owner first.
ASK = """
    #!/usr/bin/python3 -IS
    import socket, subprocess, sys
    def report(way, admission):  # A nonce of 32 bytes, and then an optional key.
        print(way + ":", "key" if admission[32] else "no key")
    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
    local = socket.socket(socket.AF_UNIX)
    local.connect("\\0brood/brood/" + sys.argv[1])
    report("local", local.makefile("rb").read()[4:])
    knock = b"".join(varint(int(part)) for part in sys.argv[1].split(".")) + bytes(32)
    knock = b"K" + subprocess.check_output("munge", input=knock).strip()
    remote = socket.create_connection(("127.0.0.1", int(sys.argv[2])))
    remote.sendall(len(knock).to_bytes(4) + knock)
    answer = remote.makefile("rb").read()[4:]
    report("remote", subprocess.check_output(["unmunge", "--metadata=/dev/null"], input=answer))
"""
# A link's greeting that was not made with the family's key.
GREETING = (b"\0\0\0\x41N" + bytes(range(64))).hex()


@pytest.fixture
def step(sh):
    """A PMIx step that is held up in a fence, and must end well once the test is through."""
    sh.write("visit", VISIT)
    rank = "env | grep ^PMIX_ >env$SLURM_PROCID; exec $PLAIN/pmix_upcalls straggle modex"
    running = sh.start(f"srun -N2 -n4 -m block --ntasks-per-node=2 sh -c '{rank}'")
    yield sh("soon test -e started; squeue -hs -o %i").out.strip()
    sh("touch go")
    done = running.wait()
    assert (done.lines, done.err) == (["straggle", "modex"], "")


def hub_port(sh):
    """The one port of srun that node servers are connected to."""
    sockets = sh("ss -Htanp", user="root").out
    dialled = set(re.findall(r'ESTAB .*:(\d+) +users:\(\("brood"', sockets))
    (port,) = dialled & set(re.findall(r'LISTEN .*:(\d+) .*\(\("srun"', sockets))
    return port


def test_a_stranger_is_turned_away_at_every_port(sh, step):
    gates = {re.search(r"URI.*:(\d+)", sh.read(f"env{rank}"))[1] for rank in (0, 2)}
    listeners = re.findall(r'(\S+):(\d+) .*\(\("(\w+)"', sh("ss -Hltnp", user="root").out)
    loopback = {port for address, port, name in listeners if (address, name) == ("127.0.0.1", "brood")}
    links = {port for _, port, name in listeners if name == "brood"} - loopback
    assert (len(gates), len(loopback - gates), len(links)) == (2, 2, 2)

    assert sh(f"./visit {min(gates)} 0.3 ''").out == "kept\n"
    for ports, words in ((loopback, "''"), (links | {hub_port(sh)}, GREETING)):
        visits = sh(f"for port in {' '.join(ports)}; do ./visit $port 20 {words}; done", user="stranger")
        assert visits.lines == ["closed"] * len(ports)
    assert "ok" not in sh("env $(cat env0) timeout 10 $PLAIN/pmix_hello 4", 1, user="stranger").lines


def test_the_rendezvous_gives_its_key_to_the_owner_but_not_to_a_stranger(sh, step):
    sh.write("ask", ASK)
    ask = f"./ask {step} {hub_port(sh)}"
    assert sh(ask).lines == ["local: key", "remote: key"]
    assert sh(ask, user="stranger").lines == ["local: no key", "remote: no key"]


# Connects and hangs up, for as long as the job has not ended.
FLOOD = """
    #!/usr/bin/python3 -IS
    import contextlib, itertools, os, socket, sys
    for count in itertools.count():
        if count == 3000:
            open("flooded", "w").close()
        if os.path.exists("through"):
            break
        for port in sys.argv[1:]:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", int(port)), 0.1) as visit:
                visit.send(b"\\xff" * (count % 2))
"""


def test_a_stranger_s_flood_of_the_pmix_ports_holds_up_no_client(sh):
    sh.write("flood", FLOOD)
    rank = "$PLAIN/pmix_hello 1; touch up; until [ -e flooded ]; do sleep 0.05; done; $PLAIN/pmix_hello 1"
    running = sh.start(f"srun -n1 sh -ec '{rank}'; touch through")
    ports = re.findall(r'127.0.0.1:(\d+) .*\(\("brood"', sh("soon test -e up; ss -Hltnp", user="root").out)
    assert len(ports) == 2
    sh(f"./flood {' '.join(ports)}", user="stranger")
    assert running.wait().lines == ["ok", "ok"]


# squat NAME COUNT silent|full|slow|gone: takes a hub's Unix name and the first ports of its sequence.
SQUAT = """
    #!/usr/bin/python3 -IS
    import contextlib, os, select, socket, sys, time
    def send(visitor, data):
        with contextlib.suppress(OSError):
            visitor.send(data)
    name, count, manner = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    job, step = map(int, name.split("/")[-1].split("."))
    seed = ((job << 32 | step) * 0x9E3779B97F4A7C15 % 2**64) >> 32
    ports = [(socket.AF_INET, ("0.0.0.0", 32768 + (seed + turn * 2654435761) % 28232)) for turn in range(count)]
    listeners, others = [], []
    for family, address in [(socket.AF_UNIX, "\\0" + name), *ports]:
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError:  # One of the cluster's own connections has it.
            continue
        listener.listen(0 if manner == "full" else 99)
        listeners.append(listener)
        if manner == "full":
            others.append(socket.socket(family))
            others[-1].connect(address)
    open("taken", "w").close()
    while not os.path.exists("through"):
        time.sleep(0.05)
        if manner == "gone" and os.path.exists("up"):
            del listeners[20:], listener
            manner = "silent"
        if manner == "slow":
            for listener in select.select(listeners, [], [], 0)[0]:
                others.append(listener.accept()[0])
                send(others[-1], b"\\0\\0\\7\\xff")
            for visitor in others:
                send(visitor, b"x")
"""


@pytest.mark.cluster(separate_hosts=True)
@pytest.mark.parametrize("manner", ["silent", "full", "slow", "gone"])
def test_a_stranger_who_takes_a_hub_s_name_and_ports_first_only_delays_its_visitors(sh, manner):
    sh.write("squat", SQUAT)
    squatter = sh.start(f"./squat brood/brood/{sh.allocate()}.0 50 {manner}", user="stranger")
    running = sh.start("soon test -e taken; srun --jobid=$JOB -N1 -n1 sh -c 'touch up; sleep 300'")
    sh("soon test -e up")
    if manner == "gone":
        # The hub takes one of the ports that have come free.
        sh("has_two() { [ $(ss -Hltnp | grep -c '[*]:[0-9].*\"srun\"') -ge 2 ]; }; soon has_two", user="root")
    here = sh.start("brood ps $JOB")
    for listing in (sh("brood ps $JOB", host="login"), here.wait()):
        assert listing.err == "" and re.search(r"\.0 .*running", listing.out)
    sh("brood terminate $JOB.0; touch through")
    running.wait(137)
    squatter.wait()


@pytest.mark.parametrize("manner", ["silent", "full"])
def test_a_stranger_cannot_make_up_a_family_outside_a_job(sh, manner):
    sh.write("squat", SQUAT)
    squatter = sh.start(f"./squat brood/local-{sh('id -u').out.strip()}/0.7 0 {manner}", user="stranger")
    done = sh("soon test -e taken; brood wait --timeout 20 0; brood ps 0; touch through")
    assert done.err == "" and "0.7" not in done.out
    squatter.wait()
