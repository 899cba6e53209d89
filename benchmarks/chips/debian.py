"""Debian's packages, unpacked into a cache folder. Nothing is installed.

It needs mmdebstrap, and takes the packages from the mirror that this system's apt uses.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

FOLDER = Path(os.environ.get("EDGEFUSE_CHIPS") or user_cache_path("edgefuse-chips"))
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _mirror():
    asked = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.split()
    if not mirrors:
        sys.exit("apt knows no Debian mirror; run `apt-get update` on a Debian system")
    return mirrors[0]


def _apt_options():
    """mmdebstrap does not read this system's settings, and its mirror may depend on these."""
    asked = ["apt-config", "dump", "Acquire::Check-Valid-Until", "Acquire::http::Proxy"]
    lines = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.splitlines()
    return [f"--aptopt={line}" for line in lines]


@dataclass(frozen=True)
class Root:
    """Packages and all that they depend on. Of several suites, the last is preferred."""

    name: str
    suites: tuple[str, ...]
    architecture: str
    packages: tuple[str, ...]

    def unpacked(self):
        """The folder that stands for `/`. The first call downloads it."""
        root, partial = FOLDER / self.name, FOLDER / f"{self.name}.partial"
        if root.exists():
            return root
        if not shutil.which("mmdebstrap"):
            sys.exit("unpacking Debian's packages needs mmdebstrap: apt-get install mmdebstrap")
        print(f"Unpacking {', '.join(self.packages)} into {root}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(partial, ignore_errors=True)
        command = [
            *("mmdebstrap", "--quiet", "--variant=extract", "--mode=chrootless"),
            *("--skip=check/qemu", f"--keyring={_KEYRING}", f"--arch={self.architecture}"),
            f'--aptopt=APT::Default-Release "{self.suites[-1]}"',
            *_apt_options(),
            f"--include={','.join(self.packages)}",
            *(self.suites[0], partial),
            *(f"deb {_mirror()} {suite} main" for suite in self.suites),
        ]
        subprocess.run(command, check=True)
        return partial.rename(root)

    def command(self, program, *libraries):
        """What runs one of an amd64 root's programs, with the root's own C library.

        `libraries` are more of its folders to search.
        """
        root = self.unpacked()
        # Before Debian 13, the C library is outside /usr.
        usual = [root / prefix / "lib/x86_64-linux-gnu" for prefix in ("usr", "")]
        loader = next(x for folder in usual for x in folder.glob("ld-linux-x86-64.so.2"))
        path = os.pathsep.join(map(str, [*usual, *(root / folder for folder in libraries)]))
        return [loader, "--library-path", path, root / program]
