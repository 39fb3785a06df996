"""An image with only a shell. Python and the libraries come from this machine, as volumes."""

import hashlib
import io
import json
import platform
import shutil
import sys
import tarfile
from pathlib import Path

IMAGE = "localhost/box:1"
WORK = "/shared"


def write_image(path):
    layer = _archive(
        {"busybox": Path(shutil.which("busybox")).read_bytes()},
        links={"lib": "usr/lib", "lib64": "usr/lib64", "bin": "usr/bin"},
    )
    settings = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {
            "Cmd": ["/busybox", "sleep", "999999"],
            "Env": [f"PATH={Path(sys.executable).parent}:/usr/bin"],
            "WorkingDir": WORK,
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    index = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {"layer.tar": layer, "config.json": json.dumps(settings).encode()}
    path.write_bytes(_archive({**files, "manifest.json": json.dumps(index).encode()}))


def _archive(files, links=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
        for name, target in (links or {}).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()
