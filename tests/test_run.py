"""A job under `graph-cache run` behaves as it does by itself, whatever happens to the cache."""

import os
import pty
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support import jobs, s3
from support.jobs import KERNELS, finished, lines, until, warnings
from support.processes import write

# It prints each signal that it gets, and ends with its input.
LISTENS = """
import os, signal, sys, threading
signal.pthread_sigmask(signal.SIG_BLOCK, heard := {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
print(os.getpid(), flush=True)
while True:
    print(signal.sigwait(heard).name, flush=True)
"""
AS_PID_1 = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.fixture
def new_pod(tmp_path):
    return jobs.pods(tmp_path)


def test_arguments_streams_variables_and_the_exit_code_are_the_jobs(new_pod, tmp_path):
    arguments = ["", "a b", "--", "--help", "$HOME", "é\n"]
    script = 'cat; printf "[%s]" "$@"; echo said >&2; echo more >/dev/fd/$KEPT; exit 7'
    with (tmp_path / "kept").open("w") as kept:
        pod = new_pod(KEPT=kept.fileno())
        process = pod.start("sh", "-c", script, "sh", *arguments, pass_fds=[kept.fileno()])
    done = finished(process, "typed")
    assert (done.code, done.out) == (7, "typed" + "".join(f"[{each}]" for each in arguments))
    assert done.err == "graph-cache: restored nothing; the cache has no kernels yet\nsaid\n"
    assert (tmp_path / "kept").read_text() == "more\n"
    assert pod.left_behind == []


def test_the_job_gets_no_other_change_than_its_folders(new_pod):
    pod = new_pod(LANG="C", LC_ALL=None, LC_CTYPE=None)
    script = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; env"
    alone = subprocess.check_output(["sh", "-c", script], env=pod.env, cwd=pod.work, text=True)
    changed = set(alone.splitlines()) ^ set(pod.run("sh", "-c", script).ok().out.splitlines())
    assert {line.partition("=")[0] for line in changed} == {
        *("TRITON_CACHE_DIR", "TRITON_CACHE_AUTOTUNING", "TORCHINDUCTOR_CACHE_DIR"),
        "GRAPH_CACHE_RUN_FOLDERS",
    }


def test_it_imports_no_torch_and_takes_an_option(new_pod, tmp_path):
    pod = new_pod(PYTHONPROFILEIMPORTTIME=1)
    done = pod.cli(
        "run", "--cache-dir", tmp_path / "other", "--", sys.executable, "-c", KERNELS, "a"
    )
    assert (done.json, jobs.kernels(tmp_path / "other")) == (["a"], ["a"])
    assert " graph_backend.folders.kernels\n" in done.err
    assert " torch\n" not in done.err


@pytest.mark.parametrize(("command", "code"), [("no-such\x1b", 127), ("./none", 127), ("/", 126)])
def test_a_command_that_cannot_run_ends_as_in_a_shell(command, code, new_pod):
    done = new_pod().run(command)
    assert (done.code, "\x1b" in done.err) == (code, False)
    assert lines(done)[-1].startswith(f"error: {ascii(command)[1:-1]}: ")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
def test_it_dies_of_the_signal_that_the_job_died_of_and_keeps_its_kernels(number, new_pod):
    dies = f"import resource; resource.setrlimit(4, (0, 0)); os.kill(os.getpid(), {number})"
    assert (pod := new_pod()).python(KERNELS + dies, "a").code == -number
    assert pod.builds("a") == []


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_reaches_the_job_once(send, new_pod):
    process = new_pod().start(sys.executable, "-c", LISTENS, start_new_session=True)
    process.stdout.readline()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGTERM):
        send(process.pid, number)
        assert process.stdout.readline() == f"{number.name}\n"
        os.kill(process.pid, signal.SIGWINCH)
        until(lambda: "ShdPnd:\t" + "0" * 16 in open(f"/proc/{process.pid}/status").read())  # noqa: SIM115
        os.kill(process.pid, signal.SIGUSR1)  # it is passed on after any second copy
        assert process.stdout.readline() == "SIGUSR1\n"
    assert finished(process).ok().out == ""


def test_killing_it_kills_the_job_and_still_stores_its_kernels(new_pod):
    process = (pod := new_pod()).start(sys.executable, "-c", KERNELS + "input()", "a")
    process.stdout.readline()
    process.kill()
    assert process.stdout.read() == ""  # so the job has ended, with its input still open
    assert "built and stored 1 triton_kernel" in finished(process).err
    assert pod.left_behind == []


def test_a_shell_can_stop_continue_and_interrupt_it_on_a_terminal(new_pod):
    pod, seen = new_pod(PS1="prompt> "), b""
    job = write(
        pod.work / "job.py",
        """
        import os
        while True:
            print("heard", input("in front %s\\n" % (os.tcgetpgrp(0) == os.getpgrp())), flush=True)
        """,
    )
    terminal, its_end = pty.openpty()
    shell = ["setsid", "--ctty", "--wait", "bash", "--norc", "--noediting", "-i"]
    process = subprocess.Popen(shell, env=pod.env, stdin=its_end, stdout=its_end, stderr=its_end)
    os.set_blocking(terminal, False)

    def types(keys, expected):
        def has_come():
            nonlocal seen
            try:
                seen += os.read(terminal, 4096)
            except BlockingIOError:
                return expected.encode() in seen

        nonlocal seen
        seen = b""
        os.write(terminal, keys.encode())
        return until(has_come)

    try:
        assert types(f"{' '.join(jobs.RUN)} {sys.executable} '{job}'\n", "in front True")
        assert types("\x1a", "Stopped")
        assert types("fg\nhello\n", "heard hello")
        assert types("\x03", "prompt> ")
        assert types("echo code $?\n", "code 130")
    finally:
        jobs.kill_all(process)


def test_as_pid_1_it_reaps_orphans_and_publishes_after_a_signal(new_pod):
    if subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")
    orphan = """
import subprocess, time
orphan = subprocess.check_output("sleep 0.1 >/dev/null & echo $!", shell=True, text=True).strip()
while os.path.exists(f"/proc/{orphan}"):
    time.sleep(0.01)
print(os.getppid(), flush=True)
input()
"""
    process = (pod := new_pod()).start(sys.executable, "-c", KERNELS + orphan, "a", before=AS_PID_1)
    assert [process.stdout.readline() for _ in range(2)] == ['["a"]\n', "1\n"]
    psutil.Process(process.pid).children()[0].terminate()
    assert (process.wait(), jobs.kernels(pod.cache)) == (128 + signal.SIGTERM, ["a"])


def test_ranks_under_torchrun_share_one_folder_and_store_each_kernel_once(new_pod):
    rank = "import os, sys; sys.argv.append('of' + os.environ['RANK'])\n" + KERNELS
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun.append(f"--master-port={free.getsockname()[1]}")
    (pod := new_pod()).builds("common")
    shows = "print(os.environ['TRITON_CACHE_DIR'], flush=True)"
    done = pod.run(sys.executable, "-c", rank + shows, "common", before=torchrun).ok()
    assert len({line for line in done.out.replace("]", "\n").splitlines() if "/" in line}) == 1
    assert jobs.kernels(pod.cache) == ["common", "of0", "of1", "of2"]
    assert pod.left_behind == []


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"GRAPH_CACHE_DIR": "/proc/none"}, "cannot write to /proc/none"),
        ({"GRAPH_CACHE_DIR": "/etc/passwd"}, "is a file"),
        ({"GRAPH_CACHE_MAX_SIZE": "much"}, "GRAPH_CACHE_MAX_SIZE"),
        ({"GRAPH_CACHE_REMOTE": "nothing://bucket"}, "without the remote"),
        ({"GRAPH_CACHE_PUSH": 1}, "without GRAPH_CACHE_REMOTE"),
        ({"CC": "false"}, "an upgrade would go unseen"),
    ],
)
def test_after_a_fault_the_job_runs_with_one_warning(variables, cause, new_pod):
    done = new_pod(**variables).run("echo", "ran")
    [warning] = warnings(done)
    assert (done.ok().out, cause in warning) == ("ran\n", True)


def test_with_a_cache_that_is_not_trusted_the_job_keeps_to_its_own_folder(new_pod):
    (pod := new_pod()).cache.mkdir()
    pod.cache.chmod(0o777)
    done = pod.run("sh", "-c", 'echo "${TRITON_CACHE_DIR:-own}"')
    assert (done.ok().out, len(warnings(done))) == ("own\n", 1)


def test_a_silent_remote_costs_one_warning_and_the_kernels_are_stored(new_pod):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        remote = {"GRAPH_CACHE_REMOTE": "s3://graphs", "GRAPH_CACHE_REMOTE_TIMEOUT": 2}
        pod = new_pod(**remote, **s3.settings(silent.getsockname()[1]), GRAPH_CACHE_PUSH=1)
        done = pod.python(KERNELS, "a")
    [warning] = warnings(done)
    assert ("no answer" in warning, done.json, jobs.kernels(pod.cache)) == (True, ["a"], ["a"])


def test_with_a_full_disk_the_job_keeps_to_its_own_folder(new_pod):
    (pod := new_pod()).builds("a" * 200)
    shows = 'echo "${TRITON_CACHE_DIR:-own}"'
    done = pod.run("sh", "-c", shows, before=["prlimit", "--fsize=10000"])
    [warning] = warnings(done)
    assert (done.ok().out, "TMPDIR" in warning, pod.left_behind) == ("own\n", True, [])
    assert pod.builds("a" * 200) == []


def test_the_job_outlives_the_process_that_keeps_its_kernels(new_pod):
    process = (pod := new_pod()).start(
        sys.executable, "-c", f"print(flush=True); input(){KERNELS}", "a"
    )
    process.stdout.readline()
    children = psutil.Process(process.pid).children()
    next(child for child in children if os.getsid(child.pid) == child.pid).kill()
    pod.cli("prune").ok()  # it leaves the folder that the job still names
    assert len(pod.left_behind) == 2
    assert finished(process, "\n").json == ["a"]
    pod.cli("prune").ok()
    assert pod.left_behind == []


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "SGLANG_CACHE_DIR"])
def test_a_folder_that_the_user_has_set_is_left_alone(variable, new_pod, tmp_path):
    (first := new_pod()).builds("a")
    (own := tmp_path / "own").mkdir()
    pod = new_pod(**{variable: own}, GRAPH_CACHE_DIR=first.cache)
    done = pod.run("sh", "-c", f'echo "${variable}"; ls "${{TRITON_CACHE_DIR:-.}}"')
    assert (done.ok().out, os.listdir(own)) == (f"{own}\n", [])
    assert f"since you have set {variable}" in lines(done)[0]


def test_a_name_that_is_taken_in_tmpdir_is_passed_over(new_pod, tmp_path):
    (pod := new_pod()).builds("a")
    folder = os.path.dirname(pod.run("sh", "-c", 'printf %s "$TRITON_CACHE_DIR"').out)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    os.symlink(elsewhere, folder)
    assert (pod.builds("a"), os.listdir(elsewhere)) == ([], [])
