"""Unpacks packages of any Debian release from the mirror that apt uses. Nothing is installed."""

import platform
import tempfile
from pathlib import Path

from support.system import run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
DOWNLOAD_SECONDS = 1200
# With no dpkg status, apt resolves as if nothing were installed. The hooks would act on the machine's own state.
APT_SETTINGS = """
Dir::Etc::SourceList "{home}/sources.list";
Dir::Etc::SourceParts "-";
Dir::State "{home}";
Dir::State::Lists "{home}/lists";
Dir::State::Status "{home}/status";
Dir::Cache "{home}";
Dir::Cache::Archives "{home}/archives";
APT::Default-Release "";
APT::Install-Recommends "false";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "3";
#clear APT::Update;
APT::Update::Error-Mode "any";
"""


def why_unusable():
    """Why this machine cannot fetch or run Debian's amd64 packages, or None."""
    if platform.machine() != "x86_64":
        return f"guests run this machine's programs, so it must be x86_64, not {platform.machine()}"
    if (system := platform.freedesktop_os_release())["ID"] != "debian":
        return f"QEMU and the kernels come from apt's Debian mirror, and this is {system['NAME']}"
    return None


def find_mirror():
    # Labels are known only after `apt-get update`.
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    for criteria in (["Label: Debian"], ["--no-release-info", f"Release: {codename}", "Component: main"]):
        if mirrors := run("apt-get", "indextargets", "--format", "$(REPO_URI)", *criteria).stdout.split():
            return mirrors[0]
    raise AssertionError("apt's sources name no Debian mirror")


def unpack(release, packages, destination, keep="*"):
    """Unpacks those among `packages` and their dependencies whose file names match `keep`."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as name:
        home = Path(name)
        for directory in ("lists", "archives"):
            (home / directory / "partial").mkdir(parents=True)
        # apt makes its lock files beside this one.
        (home / "status").touch()
        (home / "sources.list").write_text(f"deb [arch=amd64 signed-by={KEYRING}] {find_mirror()} {release} main\n")
        (home / "apt.conf").write_text(APT_SETTINGS.format(home=home))
        for command in (["update"], ["install", "--download-only", *packages]):
            run("apt-get", "-qq", "--config-file", home / "apt.conf", *command, timeout=DOWNLOAD_SECONDS)
        for package in (home / "archives").glob(f"{keep}.deb"):
            run("dpkg-deb", "--extract", package, destination, timeout=DOWNLOAD_SECONDS)
