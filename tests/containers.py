"""podman, set to reach no registry, with a small image that is made of this machine's own programs."""

import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock

BASE = "localhost/envyard-test-base"
_PROGRAMS = (
    "bash sh env cat head tail tar mkdir rm ln ls id sleep touch wc yes chmod chown dd grep stat true tr"
)
_SETTINGS = """
[containers]
default_ulimits = []
default_sysctls = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
pull_policy = "never"
"""


@pytest.fixture
def base_image(venv_cache, monkeypatch):
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    venv_cache.mkdir(exist_ok=True)
    settings, archive = venv_cache / "containers.conf", venv_cache / "base.tar"
    monkeypatch.setenv("CONTAINERS_CONF", str(settings))
    with FileLock(venv_cache / "base.lock"):
        if not settings.exists():
            settings.write_text(_SETTINGS)
            programs = [shutil.which(name) for name in _PROGRAMS.split()]
            libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
            Path("passwd").write_text("root:x:0:0::/root:/bin/bash\n")
            Path("empty").mkdir(0o1777)
            with tarfile.open(archive, "w", dereference=True) as tar:
                for path in (*programs, *set(libraries)):
                    tar.add(path, f"bin/{Path(path).name}" if path in programs else path)
                tar.add("passwd", "etc/passwd")
                tar.add("empty", "tmp")
            subprocess.run(["podman", "import", "--quiet", archive, BASE], check=True, capture_output=True)
    return BASE
