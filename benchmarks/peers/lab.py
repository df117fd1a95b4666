"""One run's scratch directory and processes, and what /proc says of them. Linux only."""

import os
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

HOST = "127.0.0.1"
PORT = int(os.environ.get("PEERS_PORT", 15000))  # peers use PORT .. PORT + 9
POSTGRES_URL = f"postgresql://postgres@{HOST}:{PORT}/postgres"
TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")


@dataclass
class Lab:
    home: Path
    dir: Path
    variant: str
    fsync: bool
    slow_disk_ms: float = 0
    procs: dict = field(default_factory=dict)  # role -> (process, signal that stops it)

    def spawn(self, role, argv, stop=signal.SIGKILL, **popen):
        if role.startswith("server") and self.slow_disk_ms:
            argv = on_a_slow_disk(argv, self.slow_disk_ms)
        with (self.dir / f"{role}.log").open("ab") as log:
            proc = subprocess.Popen(
                [str(a) for a in argv], cwd=self.dir, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **popen
            )
        self.procs[role] = proc, stop
        return proc

    def stop(self, role):
        proc, stop = self.procs.pop(role)
        proc.send_signal(stop)
        proc.wait()

    def stop_all(self):
        for role in reversed(list(self.procs)):
            self.stop(role)

    def wait_for(self, what, ready, timeout=60):
        deadline = time.monotonic() + timeout
        while not ready():
            if dead := [role for role, (proc, _) in self.procs.items() if proc.poll() is not None]:
                raise RuntimeError(f"{dead[0]} exited while waiting for {what}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waiting for {what}")
            time.sleep(0.02)

    def wait_for_port(self, port):
        def listening():
            with socket.socket() as s:
                return s.connect_ex((HOST, port)) == 0

        self.wait_for(f"port {port}", listening)

    def start_postgres(self):
        """A fresh cluster with stock settings. Returns its version."""
        bin = Path(os.environ.get("PG_BIN", "/usr/lib/postgresql/15/bin"))
        data = self.dir / "postgres"
        data.mkdir()
        user = {}
        if os.geteuid() == 0:
            user = {"user": "postgres", "group": "postgres", "extra_groups": []}
            self.dir.chmod(0o711)
            shutil.chown(data, "postgres", "postgres")
        initdb = [bin / "initdb", "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, cwd=self.dir, **user)
        commit = f"synchronous_commit={'on' if self.fsync else 'off'}"
        postgres = [bin / "postgres", "-D", data, "-h", HOST, "-p", PORT, "-k", "", "-c", commit]
        self.spawn("server", postgres, stop=signal.SIGQUIT, **user)
        ready = [bin / "pg_isready", "-q", "-d", POSTGRES_URL]
        self.wait_for("postgres", lambda: subprocess.run(ready).returncode == 0)
        return version_of(bin / "postgres")

    def pids(self):
        """role -> process ids. The client is this process; the others include their descendants."""
        parent = {int(p): int(s[1]) for p in (it.name for it in Path("/proc").glob("[0-9]*")) if (s := _stat(p))}
        roles = {"client": [os.getpid()]}
        for role, (proc, _) in self.procs.items():
            roles[role] = tree = [proc.pid]
            for pid in tree:
                tree.extend(child for child in parent if parent[child] == pid)
        return roles

    def cpu_ms(self):
        """role -> user + system time so far, with that of children that have exited."""
        return {
            role: TICK_MS * sum(int(t) for pid in pids for t in _stat(pid)[11:15]) for role, pids in self.pids().items()
        }

    def memory_mb(self, kind):
        """role -> MiB of `kind`: Rss, or Pss, which counts shared pages once."""
        return {role: sum(_memory_kb(pid, kind) for pid in pids) / 1024 for role, pids in self.pids().items()}


def delaying_syncs(milliseconds):
    """The options with which strace makes each sync take so much longer."""
    calls = "fsync,fdatasync"
    delay = f"inject={calls}:delay_exit={round(1000 * milliseconds)}"
    return ["-f", "-o", os.devnull, "-e", f"trace={calls}", "-e", delay]


def on_a_slow_disk(argv, milliseconds):
    """-D leaves the program as our child, so that it is the one to be counted and signalled."""
    return ["strace", "-D", "--seccomp-bpf", *delaying_syncs(milliseconds), *argv]


def require_free_ports():
    for port in range(PORT, PORT + 10):
        with socket.socket() as s:
            s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                s.bind((HOST, port))
            except OSError:
                raise SystemExit(f"port {port} is in use: set PEERS_PORT") from None


def version_of(program):
    return subprocess.check_output([program, "--version"], text=True).strip()


def machine_busy_ms():
    user, nice, system, _idle, _iowait, irq, softirq = map(int, _read("/proc/stat").split()[1:8])
    return TICK_MS * (user + nice + system + irq + softirq)


def _read(path):
    try:
        return Path(path).read_text()
    except (FileNotFoundError, ProcessLookupError):  # the process has gone
        return ""


def _stat(pid):
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _memory_kb(pid, kind):
    lines = _read(f"/proc/{pid}/smaps_rollup").splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))
