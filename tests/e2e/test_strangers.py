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


def test_a_stranger_is_turned_away_at_every_port(sh, step):
    gates = {re.search(r"URI.*:(\d+)", sh.read(f"env{rank}"))[1] for rank in (0, 2)}
    listeners = re.findall(r'(\S+):(\d+) .*\(\("(\w+)"', sh("ss -Hltnp", user="root").out)
    loopback = {port for address, port, name in listeners if (address, name) == ("127.0.0.1", "brood")}
    links = {port for _, port, name in listeners if name == "brood"} - loopback
    hubs = set(re.findall(r":(\d+) +users:\(\(.brood", sh("ss -Htnp state established", user="root").out))
    hubs &= {port for _, port, name in listeners if name == "srun"}
    assert (len(gates), len(loopback - gates), len(links), len(hubs)) == (2, 2, 2, 1)

    assert sh(f"./visit {min(gates)} 0.3 ''").out == "kept\n"
    for ports, words in ((loopback, "''"), (links | hubs, GREETING)):
        visits = sh(f"for port in {' '.join(ports)}; do ./visit $port 20 {words}; done", user="stranger")
        assert visits.lines == ["closed"] * len(ports)
    assert "ok" not in sh("env $(cat env0) timeout 10 $PLAIN/pmix_hello 4", 1, user="stranger").lines


def test_the_rendezvous_gives_its_key_to_the_owner_but_not_to_a_stranger(sh, step):
    ask = f"""/usr/bin/python3 -ISc 'import socket; s = socket.socket(socket.AF_UNIX)
s.connect("\\0brood/brood/{step}"); print(len(s.makefile("rb").read()))'"""
    key_bytes = 32
    assert int(sh(ask).out) >= int(sh(ask, user="stranger").out) + key_bytes
