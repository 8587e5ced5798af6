"""Stand-ins for what the launch scripts call: gcloud, the clock, and a host's Python and uv."""

import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import time

import pytest

LAUNCH = pathlib.Path(__file__).parent.parent / "launch"
SLICE = ["--name=pod", "--zone", "z1", "--type=v5e-16", "--root=gs://b/my runs"]
AWKWARD = ["--config=large_tpu", '--config.name=it\'s $HOME; `id` "*" \\\n&']

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")

# Of the flags that Google Cloud SDK 588 lists for each command, those that the tests use.
_FLAGS = {
    "queued-resources create": {
        "--node-id",
        "--accelerator-type",
        "--runtime-version",
        "--spot",
        "--internal-ips",
        "--description",
    },
    "queued-resources describe": set(),
    "queued-resources delete": {"--force"},
    "queued-resources list": set(),
    "tpu-vm describe": set(),
    "tpu-vm ssh": {"--worker", "--command", "--ssh-flag"},
    "tpu-vm scp": {"--worker", "--scp-flag"},
}
_ALPHA_FLAGS = {
    "queued-resources create": {"--autocheckpoint-enabled"},
    "tpu-vm ssh": {"--tunnel-through-iap"},
    "tpu-vm scp": {"--tunnel-through-iap"},
}
_EVERYWHERE = {"--zone", "--project", "--format", "--quiet"}

# It gives each question the next of the answers, where null is a failure, and a list is what
# some hosts say while others are silent. It ends a script that asks more than was foreseen.
# Where there are hosts, it copies to their homes and runs commands there.
_GCLOUD = f"""#!{sys.executable} -SE
import json, os, pathlib, shutil, signal, subprocess, sys
here = pathlib.Path(__file__).parent
with (here / "calls").open("a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
plan = json.loads((here / "plan").read_text())
_, verb, *words = sys.argv[sys.argv.index("tpus") + 1 :]
command = "".join(w.partition("=")[2] for w in words if w.startswith("--command="))

def take(queue):
    first = queue.pop(0)
    (here / "plan").write_text(json.dumps(plan))
    return first

for text, statuses in plan["statuses"].items():
    if text in (command or verb) and statuses and (status := take(statuses)):
        if status < 0:
            os.killpg(0, -status)
        sys.exit(status)
if verb == "scp":
    shutil.copy(words[0], here)
    (here / "agent").write_text(os.environ.get("SSH_AUTH_SOCK", ""))
    for host in plan["hosts"]:
        shutil.copy(words[0], pathlib.Path(host["HOME"], words[1].partition(":")[2]))
elif verb == "ssh" and plan["hosts"]:
    shells = [subprocess.Popen(command, shell=True, env=h, cwd=h["HOME"]) for h in plan["hosts"]]
    sys.exit(max(shell.wait() for shell in shells))
elif verb in ("describe", "list") or command.endswith("host.sh status"):
    if not plan["answers"]:
        os.killpg(0, signal.SIGKILL)
    answer = take(plan["answers"])
    print(answer if isinstance(answer, str) else "".join(answer or []))
    sys.exit(not isinstance(answer, str))
"""

# Time passes only in `sleep`, and at once.
_SLEEP = "#!/bin/sh\necho $(($(cat ~/clock) + $1)) > ~/clock\n"
_DATE = f"""#!/bin/sh
exec {sys.executable} -SE -c 'import sys, time
now = int(sys.argv[1])
form = sys.argv[-1][1:] if sys.argv[-1][0] == "+" else "%c"
print(now if form == "%s" else time.strftime(form, time.gmtime(now)))' "$(cat ~/clock)" "$@"
"""

# Python and uv in one. It notes what it is asked to install, and runs ~/job in bert_jax's place.
_PYTHON = """#!/bin/bash
case "$*" in
  "-c "*) exit ;;
  "-m bert_jax"* | "-m pytest"*)
    printf '%s\\0' "$BERT_JAX_ROOT" "$@" >> ~/seen
    exec ~/job ;;
  *"venv "*)
    mkdir -p "${!#}/bin"
    for tool in python uv; do cp "$0" "${!#}/bin/$tool"; done ;;
esac
echo "${UV_EXCLUDE_NEWER:-any time}: ${0##*/} $*" >> ~/installs
"""


def write_program(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gcloud:
    """Runs the scripts of launch/tpu in a small clone, as on the user's machine."""

    def __init__(self, home):
        self.home, self.clone = home, home / "clone"
        for name, text in {"gcloud": _GCLOUD, "sleep": _SLEEP, "date": _DATE}.items():
            write_program(home / name, text)
        (home / "clock").write_text("1800000000")  # 08:00 on 15 January 2027.
        shutil.copytree(LAUNCH, self.clone / "launch")
        (self.clone / "setup.py").touch()
        subprocess.run(["git", "init", "--quiet", self.clone], check=True)
        self.environment = {
            "PATH": f"{home}:{os.environ['PATH']}",
            "HOME": str(home),
            "SSH_AUTH_SOCK": str(home / "no_agent"),
        }

    def __call__(self, script, *arguments, answers=(), statuses=None, hosts=(), folder=None):
        """Gives the ended process, and the words after `tpus` of each call to gcloud.

        `statuses` has, for a verb or a part of a remote command, the exit statuses of its first
        calls. A negative one is a signal to the script and to gcloud, as from a terminal.
        """
        plan = {"answers": answers, "statuses": statuses or {}}
        plan["hosts"] = [host.environment for host in hosts]
        (self.home / "plan").write_text(json.dumps(plan))
        (self.home / "calls").write_text("")
        done = subprocess.run(
            [(folder or self.clone / "launch") / "tpu" / f"{script}.sh", *SLICE, *arguments],
            env=self.environment,
            start_new_session=True,
            capture_output=True,
            text=True,
            timeout=120,
        )
        track = ["alpha"] if "--alpha" in arguments else []
        calls = []
        for words in map(json.loads, (self.home / "calls").read_text().splitlines()):
            call = words[len(track) + 2 :]
            assert words == [*track, "compute", "tpus", *call] and "--zone=z1" in call
            command = " ".join(call[:2])
            used = {word.partition("=")[0] for word in call if word.startswith("--")}
            if track:
                used -= _ALPHA_FLAGS.get(command, set())
            assert used <= _FLAGS[command] | _EVERYWHERE
            calls.append(call)
        return done, calls


class Host:
    """A home in which the real host.sh runs."""

    def __init__(self, home):
        self.home = home
        for tool in "python3", "uv":
            write_program(home / "bin" / tool, _PYTHON)
        self.environment = {"PATH": f"{home}/bin:{os.environ['PATH']}", "HOME": str(home)}
        self.will_run("true")

    def will_run(self, script):
        write_program(self.home / "job", f"#!/bin/bash\n{script}\n")

    def run(self, *command, **variables):
        environment = self.environment | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def __call__(self, *arguments, **variables):
        """The output of a host.sh that succeeds."""
        done = self.run(LAUNCH / "host.sh", *arguments, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def wait_for(self, name):
        wait_until((self.home / name).exists)

    def last_status(self):
        wait_until(lambda: "running" not in self("status"))
        return self("status").strip()

    def seen(self):
        """The root and the arguments of each job so far."""
        return (self.home / "seen").read_text().split("\0")[:-1]


def remote_command(call):
    return next(word for word in call if word.startswith("--command=")).partition("=")[2]


def remote_words(call):
    """The words that a real shell makes of the call's command."""
    script = f"printf '%s\\0' {remote_command(call)}"
    return subprocess.check_output(["sh", "-c", script]).decode().split("\0")[:-1]


def verbs(calls):
    """Each call's verb: that of host.sh, or else that of gcloud."""
    return [
        shlex.split(remote_command(call).rpartition("host.sh ")[2])[0] if "ssh" in call else call[1]
        for call in calls
    ]


def actions(calls):
    """The verbs that change something. A restart counts as a start."""
    changes = [verb for verb in verbs(calls) if verb not in ("describe", "list", "status")]
    return ["start" if verb == "restart" else verb for verb in changes]


def said(*statuses):
    return "\n".join(f"bert_jax: {status}" for status in statuses)
