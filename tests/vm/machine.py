"""The guest: a qemu process with no network, and a way to run commands in it."""

import json
import os
import socket
import subprocess
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

BOOT_TIMEOUT_SECONDS = 900
COMMAND_TIMEOUT_SECONDS = 300
KVM_TIMEOUT_SECONDS = 20

QEMU = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"]
KVM = ["-accel", "kvm", "-cpu", "host"]
EMULATION = ["-accel", "tcg", "-cpu", "Nehalem"]


@dataclass
class Outcome:
    """The result of one command. `code` is None if the command timed out."""

    code: int | None
    stdout: str
    stderr: str

    def __str__(self) -> str:
        ending = "timed out" if self.code is None else f"exit code {self.code}"
        return f"{self.stdout}{self.stderr}({ending})"


def kvm_works(kernel: Path) -> bool:
    """Whether a kernel boots under KVM. Inside another VM, /dev/kvm may exist and not work."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    # With no disk, a kernel that has booted panics, and qemu exits.
    boot = ["-m", "512", "-serial", "stdio", "-kernel", str(kernel)]
    command = [*QEMU, *KVM, *boot, "-append", "console=ttyS0 panic=-1"]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=KVM_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return b"Unable to mount root fs" in result.stdout


class Machine:
    """A guest that boots from its own copy of an image. Its logs go to the directory `work`."""

    def __init__(self, image: Path, work: Path) -> None:
        self.image = image
        self.work = work
        self.disk = work / "disk"
        # Whatever the guest writes to /dev/virtio-ports/messages is in this file at once.
        self.messages = work / "messages.log"
        self.uses_kvm = kvm_works(image / "kernel")
        self.qemu: subprocess.Popen[bytes] | None = None
        subprocess.run(["cp", "--sparse=always", image / "disk", self.disk], check=True)

    def boot(self) -> None:
        # The path of a socket is limited to about 100 bytes, so it is not under `work`.
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
            address = f"{directory}/commands"
            listener.bind(address)
            listener.listen()
            listener.settimeout(60)
            self.qemu = subprocess.Popen(self.qemu_command(address), stdin=subprocess.DEVNULL)
            self.connection, _ = listener.accept()
        self.answers = self.connection.makefile()
        self.run("systemctl is-system-running --wait", timeout=BOOT_TIMEOUT_SECONDS)

    def qemu_command(self, address: str) -> list[str]:
        options = [
            ("-machine", "q35"),
            ("-smp", "2"),
            ("-m", "4G"),
            ("-kernel", self.image / "kernel"),
            ("-initrd", self.image / "initrd"),
            ("-append", "root=/dev/vda rw console=ttyS0 panic=-1 quiet"),
            ("-drive", f"file={self.disk},format=raw,if=virtio"),
            ("-drive", f"file={self.work}/files.disk,format=raw,if=virtio,readonly=on"),
            ("-device", "virtio-rng"),
            ("-device", "virtio-serial"),
            ("-chardev", f"file,id=console,path={self.work}/console.log,append=on"),
            ("-serial", "chardev:console"),
            ("-chardev", f"socket,id=commands,path={address}"),
            ("-device", "virtserialport,chardev=commands,name=commands"),
            ("-chardev", f"file,id=messages,path={self.messages},append=on"),
            ("-device", "virtserialport,chardev=messages,name=messages"),
        ]
        command = QEMU + (KVM if self.uses_kvm else EMULATION)
        for option, value in options:
            command += [option, str(value)]
        return command

    def cut_power(self) -> None:
        """`kill -9` of qemu. The guest loses everything that it has not written to its disk."""
        if self.qemu is not None:
            self.qemu.kill()
            self.qemu.wait()
            self.qemu = None

    def run(
        self, script: str, user: str = "root", timeout: int = COMMAND_TIMEOUT_SECONDS
    ) -> Outcome:
        """Runs a bash script, which stops at its first error. A user gets a login shell."""
        script = f"set -e -o pipefail\n{script}"
        if user == "root":
            command = ["bash", "-c", script]
        else:
            command = ["su", "--login", user, "--command", script]
        request = {"id": uuid.uuid4().hex, "command": command, "timeout": timeout}
        started = time.monotonic()
        self.connection.settimeout(timeout + 60)
        self.connection.sendall(json.dumps(request).encode() + b"\n")
        line = self.answers.readline()
        if not line:
            raise ConnectionError(f"qemu has exited; see {self.work}/console.log")
        answer = json.loads(line)
        if answer["id"] != request["id"]:
            raise ConnectionError("the guest answered another command")
        outcome = Outcome(answer["code"], answer["stdout"], answer["stderr"])
        with open(self.work / "commands.log", "a") as log:
            seconds = time.monotonic() - started
            shown = script.partition("\n")[2].strip()
            print(f"{user}$ {shown}\n{outcome} after {seconds:.1f} s\n", file=log)
        return outcome

    def output(
        self, script: str, user: str = "root", timeout: int = COMMAND_TIMEOUT_SECONDS
    ) -> str:
        """The standard output of a script that must succeed, without the last line break."""
        outcome = self.run(script, user, timeout)
        assert outcome.code == 0, f"{user}$ {script}\n{outcome}"
        return outcome.stdout.strip()
