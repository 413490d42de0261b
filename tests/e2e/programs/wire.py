"""A raw PMI-1 and PMI-2 client on PMI_FD or PMI_PORT, for what no library would send or show.

`connect(version)` returns a client whose methods are the same for both protocols. `call` sends any
command and returns the reply's fields; `send` sends any bytes.
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence

Fields = dict[str, str]
Pairs = Sequence[tuple[str, object]]

RANK, SIZE = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
CHILD = "PMI_SPAWNED" in os.environ
HOST = socket.gethostname()
SELF = os.path.abspath(sys.argv[0])


def say(*words: object) -> None:
    """Prints a line in one piece."""
    os.write(1, os.fsencode(" ".join(map(str, words)) + "\n"))


def touch(name: str) -> None:
    with open(name, "a"):
        pass


def until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.02)


def await_file(name: str) -> None:
    until(lambda: os.path.exists(name))


class Command:
    """One program of a spawn. Keyword arguments are its info keys."""

    def __init__(self, program: str, *arguments: str, n: int = 1, **info: str) -> None:
        self.program, self.arguments, self.n, self.info = program, arguments, n, info


def shell(script: str, n: int = 1, **info: str) -> Command:
    return Command("/bin/sh", "-c", script, n=n, **info)


def numbered(key: str, value: str, pairs: Mapping[str, str]) -> Pairs:
    return [each for i, (k, v) in enumerate(pairs.items()) for each in ((f"{key}{i}", k), (f"{value}{i}", v))]


class Client:
    def __init__(self) -> None:
        if "PMI_FD" in os.environ:
            self.socket = socket.socket(fileno=int(os.environ["PMI_FD"]))
        else:
            host, port = os.environ["PMI_PORT"].split(":")
            self.socket = socket.create_connection((host, int(port)))
        self.input = self.socket.makefile("rb")

    def send(self, text: str) -> None:
        self.socket.sendall(os.fsencode(text))

    def line(self) -> Fields:
        """The next PMI-1 message. A value runs to the end of the line."""
        line = os.fsdecode(self.input.readline())
        if not line:
            raise EOFError("the server closed PMI_FD")
        head, found, value = line.removesuffix("\n").partition(" value=")
        return dict(word.split("=", 1) for word in head.split()) | ({"value": value} if found else {})

    def greet(self, version: int, subversion: int) -> Fields:
        self.send(f"cmd=init pmi_version={version} pmi_subversion={subversion}\n")
        reply = self.line()
        assert (reply["cmd"], reply["rc"], reply["pmi_version"]) == ("response_to_init", "0", str(version)), reply
        return reply


class Pmi1(Client):
    def init(self) -> None:
        self.greet(1, 1)
        self.job = self.must("get_my_kvsname")["kvsname"]
        self.appnum = int(self.must("get_appnum")["appnum"])

    def call(self, command: str, **fields: object) -> Fields:
        self.send(" ".join([f"cmd={command}", *(f"{key}={value}" for key, value in fields.items())]) + "\n")
        return self.line()

    def must(self, command: str, **fields: object) -> Fields:
        reply = self.call(command, **fields)
        assert reply["rc"] == "0", reply
        return reply

    def put(self, key: str, value: str) -> None:
        self.must("put", kvsname=self.job, key=key, value=value)

    def get(self, key: str) -> str | None:
        reply = self.call("get", kvsname=self.job, key=key)
        return reply["value"] if reply["rc"] == "0" else None

    def fence(self) -> None:
        assert self.must("barrier_in")["cmd"] == "barrier_out"

    def mapping(self) -> str | None:
        return self.get("PMI_process_mapping")

    def universe(self) -> int:
        return int(self.must("get_universe_size")["size"])

    def publish(self, name: str, port: str) -> bool:
        return self.call("publish_name", service=name, port=port)["rc"] == "0"

    def lookup(self, name: str) -> str | None:
        reply = self.call("lookup_name", service=name)
        return reply["port"] if reply["rc"] == "0" else None

    def unpublish(self, name: str) -> bool:
        return self.call("unpublish_name", service=name)["rc"] == "0"

    def spawn(self, *commands: Command, **preput: str) -> bool:
        for index, each in enumerate(commands, 1):
            pairs = [("nprocs", each.n), ("execname", each.program), ("totspawns", len(commands))]
            pairs += [("spawnssofar", index), ("argcnt", len(each.arguments))]
            pairs += [(f"arg{i}", argument) for i, argument in enumerate(each.arguments, 1)]
            pairs += [("preput_num", len(preput)), *numbered("preput_key_", "preput_val_", preput)]
            pairs += [("info_num", len(each.info)), *numbered("info_key_", "info_val_", each.info)]
            self.send("mcmd=spawn\n" + "".join(f"{key}={value}\n" for key, value in pairs) + "endcmd\n")
        reply = self.line()
        assert reply["cmd"] == "spawn_result", reply
        return reply["rc"] == "0"

    def finalize(self) -> None:
        assert self.must("finalize")["cmd"] == "finalize_ack"


class Pmi2(Client):
    def init(self) -> None:
        self.greet(2, 0)
        self.welcome = self.must("fullinit", pmijobid=os.environ.get("PMI_JOBID", "0"), pmirank=RANK, threaded="FALSE")
        self.job = self.must("job-getid")["jobid"]
        self.appnum = int(self.welcome["appnum"])

    def post(self, command: str, pairs: Pairs) -> None:
        body = "".join(f"{key}={str(value).replace(';', ';;')};" for key, value in [("cmd", command), *pairs])
        self.send(f"{len(os.fsencode(body)):<6}{body}")

    def reply(self) -> Fields:
        header = self.input.read(6)
        if not header:
            raise EOFError("the server closed PMI_FD")
        words = os.fsdecode(self.input.read(int(header))).replace(";;", "\0").split(";")[:-1]
        return dict(word.replace("\0", ";").split("=", 1) for word in words)

    def call(self, command: str, **fields: object) -> Fields:
        self.post(command, [(key.replace("_", "-"), value) for key, value in fields.items()])
        return self.reply()

    def must(self, command: str, **fields: object) -> Fields:
        reply = self.call(command, **fields)
        assert (reply["cmd"], reply["rc"]) == (f"{command}-response", "0"), reply
        return reply

    def find(self, command: str, **fields: object) -> str | None:
        reply = self.must(command, **fields)
        return {"TRUE": reply.get("value", ""), "FALSE": None}[reply["found"]]

    def put(self, key: str, value: str) -> None:
        self.must("kvs-put", key=key, value=value)

    def get(self, key: str) -> str | None:
        return self.find("kvs-get", jobid=self.job, srcid=-1, key=key)

    def fence(self) -> None:
        self.must("kvs-fence")

    def mapping(self) -> str | None:
        return self.find("info-getjobattr", key="PMI_process_mapping")

    def universe(self) -> int:
        return int(self.find("info-getjobattr", key="universeSize") or -1)

    def publish(self, name: str, port: str) -> bool:
        return self.call("name-publish", name=name, port=port, infokeycount=0)["rc"] == "0"

    def lookup(self, name: str) -> str | None:
        reply = self.call("name-lookup", name=name, infokeycount=0)
        assert reply.get("port") == reply.get("value"), "MPICH reads the one, Slurm's client the other"
        return reply["port"] if reply["rc"] == "0" else None

    def unpublish(self, name: str) -> bool:
        return self.call("name-unpublish", name=name, infokeycount=0)["rc"] == "0"

    def spawn(self, *commands: Command, **preput: str) -> bool:
        pairs = [("ncmds", len(commands)), ("preputcount", len(preput)), *numbered("ppkey", "ppval", preput)]
        for each in commands:
            pairs += [("subcmd", each.program), ("maxprocs", each.n), ("argc", len(each.arguments))]
            pairs += [(f"argv{i}", argument) for i, argument in enumerate(each.arguments)]
            pairs += [("infokeycount", len(each.info)), *numbered("infokey", "infoval", each.info)]
        self.post("spawn", pairs)
        # Slurm's client ignores rc, and takes only another reply name for a failure.
        return self.reply()["cmd"] == "spawn-response"

    def finalize(self) -> None:
        self.must("finalize")


def connect(version: int = int(os.environ.get("VERSION", "2"))) -> Pmi1 | Pmi2:
    client = Pmi1() if version == 1 else Pmi2()
    client.init()
    return client
