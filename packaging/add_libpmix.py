"""add_libpmix.py ENVIRONMENT WHEEL DIRECTORY: writes the wheel there, with the libpmix of a conda environment in it.

pip installs that under PREFIX/lib/brood/pmix, with the libraries that it needs and the licences of all.
"""

import base64
import hashlib
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

NOTICE = "These packages of conda-forge are in this directory. Each one's recipe there names its source.\n\n"


def needed(home: Path, libraries: list[Path]) -> set[Path]:
    """These libraries, and those of the environment that they load."""
    listing = subprocess.check_output(["ldd", *libraries], text=True, env={"PATH": "/usr/bin:/bin"})
    found = (Path(path) for path in re.findall(r"=> (\S+)", listing))
    return {*libraries, *(path.parent.resolve() / path.name for path in found if path.is_relative_to(home))}


def licences(home: Path, paths: set[Path]) -> dict[str, bytes]:
    """The licences of the packages that these files come from, and a list of those."""
    files: dict[str, bytes] = {}
    notice, unowned = NOTICE, set(paths)
    for record in sorted(home.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if own := paths & {home / name for name in package["files"]}:
            texts = [
                path for path in Path(package["extracted_package_dir"]).glob("info/licenses/**/*") if path.is_file()
            ]
            if not texts:
                sys.exit(f"brood: the licence of {package['name']} is not at hand: remove {home}, and run this again")
            files |= {f"licenses/{package['name']}/{path.name}": path.read_bytes() for path in texts}
            notice += f"{package['name']} {package['version']} {package['build']}: {package['license']}\n"
            unowned -= own
    if unowned:
        sys.exit(f"brood: no package has {unowned.pop()}")
    return files | {"licenses/README": notice.encode()}


def contents(home: Path) -> dict[str, bytes]:
    paths = needed(home, [home / "lib/libpmix.so.2", *home.glob("lib/pmix/*.so")])
    paths |= set(home.glob("share/pmix/help-*.txt"))
    # On another host, anyone might make a directory of the name that is compiled in, and put plugins there.
    nowhere = b"/dev/null".ljust(len(bytes(home)), b"/")
    files = {str(path.relative_to(home)): path.read_bytes().replace(bytes(home), nowhere) for path in sorted(paths)}
    return files | licences(home, paths)


def record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"


def main(environment: str, wheel: str, directory: str) -> None:
    place = "-".join(Path(wheel).name.split("-")[:2]) + ".data/data/lib/brood/pmix"
    added = {f"{place}/{name}": data for name, data in contents(Path(environment).resolve()).items()}
    Path(directory).mkdir(parents=True, exist_ok=True)
    output = Path(directory, Path(wheel).name)
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(output, "w") as new:
        for name, data in added.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            new.writestr(entry, data, zipfile.ZIP_DEFLATED)
        lines = "".join(record_line(name, data) for name, data in added.items()).encode()
        for entry in old.infolist():
            new.writestr(entry, lines * entry.filename.endswith(".dist-info/RECORD") + old.read(entry))
    print(f"brood: built {output}")


if __name__ == "__main__":
    main(*sys.argv[1:])
