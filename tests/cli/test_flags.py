import os
import signal
import sys

import pytest

from reconvene.agent.environment import Environment
from reconvene.cli import run
from reconvene.cli.flags import FLAGS, job_spec, worker_command
from reconvene.cli.grammar import from_options
from reconvene.cli.main import main
from reconvene.errors import UsageError
from reconvene.ipc import framing
from reconvene.membership.model import JobPolicy, Timeouts
from reconvene.net.addresses import Endpoint
from reconvene.spec import CommandKind, JobSpec, Streams
from reconvene.ssh.plan import SshOptions
from tests.support import ROOT

C10D = "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=head"


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.py").touch()


def config(line, *more, **variables):
    options, words = run.parser().parse([*line.split(), *more], variables)
    return run.node_config(options, worker_command(options, words), variables)[1]


def specs(*flags):
    options, words = run.parser().parse([*flags, "s.py"], {})
    return job_spec(options, worker_command(options, words)), from_options(SshOptions, options)


@pytest.mark.slow
def test_every_torchrun_flag_is_known_in_every_spelling(launch):
    code = "from torch.distributed.run import *; print(*get_args_parser()._option_string_actions)"
    spellings = set(launch(code, launcher=(sys.executable, "-c")).ends_with(0).out.split())
    ours = {f"--{name}" for flag in FLAGS if not flag.ours for name in (flag.name, flag.key)}
    ours |= {"-h", "--help", "-m", "-r", "-t", "--print-completion", "--print_completion"}
    assert {"--nnodes", "--nproc_per_node"} <= spellings <= ours


SAMPLES = {
    "nnodes": "3",
    "nproc-per-node": "3",
    "rdzv-backend": "c10d",
    "rdzv-endpoint": "head:7",
    "rdzv-id": "job",
    "rdzv-conf": "join_timeout=7",
    "max-restarts": "3",
    "role": "trainer",
    "log-dir": "logs",
    "redirects": "1",
    "tee": "0:1,12:3",
    "log-line-prefix-template": "${hostname}:",
    "exit-barrier-timeout": "7.5",
    "local-ranks-filter": "0,2",
    "duplicate-stdout-filters": "a",
    "duplicate-stderr-filters": "b",
    "node-rank": "1",
    "master-addr": "head",
    "master-port": "7",
    "local-addr": "me",
    "signals-to-handle": "SIGTERM",
    "shutdown-timeout": "7",
}


@pytest.mark.parametrize(("name", "value"), SAMPLES.items())
def test_both_spellings_and_the_variable_have_the_same_effect(name, value):
    base = {"PET_NNODES": "2", "PET_MASTER_ADDR": "other"}
    key = name.replace("-", "_")
    dashed = config(f"--{name} {value} s.py", **base)
    assert dashed != config("s.py", **base)
    assert dashed == config(f"--{key}={value} s.py", **base)
    assert dashed == config("s.py", **{**base, f"PET_{key.upper()}": value})


@pytest.mark.parametrize("flag", [flag for flag in FLAGS if flag.default], ids=lambda flag: flag.name)
def test_the_default_that_help_shows_is_the_specifications(flag):
    assert specs(f"--{flag.name}={flag.default}") == specs()


def test_no_flag_is_dropped_for_want_of_a_field():
    fields = {name for kind in (JobSpec, JobPolicy, SshOptions) for name in kind.__annotations__}
    read_by_name = {
        "nnodes",
        "rdzv_id",
        "module",
        "no_python",
        "run_path",
        "dashboard",
        "requeue",
        "health_port",
    }
    without_effect = {"monitor_interval", "start_method"}
    assert {flag.key for flag in FLAGS} - fields == read_by_name | without_effect


def test_a_specification_survives_a_message():
    flags = [f"--{name}={value}" for name, value in SAMPLES.items()]
    flags += ["--numa-binding=node", "--checkpoint-signal=USR1", "--dashboard", "--fatal-exit-codes=2-4"]
    spec, _ = specs(*flags, "--world-sizes=9", "--preload=a", "--log-dir=\udcff")
    assert framing.decode(framing.encode(spec), JobSpec) == spec


def test_the_command_line_beats_a_variable_even_a_bad_one():
    assert config("--nproc-per-node=2 s.py", PET_NPROC_PER_NODE="-").workers == 2


@pytest.mark.parametrize("text", ["1", "true", "True", "YES", "2", "0", "false", "False", "no", ""])
def test_switches_take_words_and_numbers(text):
    expected = text.lower() in ("1", "true", "yes", "2")
    assert config("s.py", PET_VIRTUAL_LOCAL_RANK=text).spec.virtual_local_rank is expected


def test_kubeflows_empty_standalone_is_true():
    variables = {"PET_NNODES": "1:2", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "worker-0:23456"}
    assert config("s.py", **variables).rendezvous.endpoint
    assert config("s.py", PET_STANDALONE="", **variables).rendezvous.endpoint is None


def test_any_other_empty_variable_is_unset():
    empty = {f"PET_{flag.key.upper()}": "" for flag in FLAGS if flag.name != "standalone"}
    assert config("--nnodes=2 s.py", **empty) == config("--nnodes=2 s.py")


@pytest.mark.parametrize("typed", ["--nproc-per=2", "--nproc_per 2", "--nproc=2"])
def test_abbreviations(typed):
    assert config(f"{typed} s.py").workers == 2


def test_our_flags_do_not_spoil_torchruns_abbreviations():
    assert config("--t 3 s.py").spec.tee == Streams(3)
    assert config("--no- true").command.kind is CommandKind.PROGRAM


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("s.py --r --m=1 --log --nnodes 9 -m -h --help", "--r --m=1 --log --nnodes 9 -m -h --help"),
        ("-r3 -t 1 -- s.py --r", "--r"),
        ("s.py -- --r -- x", "--r -- x"),
        ("--role s.py s.py s.py", "s.py"),
        ("-mt 3 s --x", "--x"),
    ],
)
def test_the_scripts_flags_are_passed_on_untouched(line, arguments):
    assert config(line).command.arguments == tuple(arguments.split())


@pytest.mark.parametrize(
    ("line", "endpoint"),
    [
        ("--nnodes=2", Endpoint("127.0.0.1", 29500)),
        ("--nnodes=2 --master-addr=fd00::1 --master-port=7", Endpoint("fd00::1", 7)),
        ("--nnodes=2 --master-addr=x --rdzv-endpoint=[fd00::1]:7", Endpoint("fd00::1", 7)),
        (C10D, Endpoint("head", 29400)),
        ("--nnodes=2 --rdzv-backend=c10d", Endpoint("localhost", 29400)),
        ("--rdzv-backend=c10d --rdzv-endpoint=head:7", None),
        ("--rdzv-backend=c10d --rdzv-endpoint=localhost:0 --nnodes=1:4", None),
        ("--rdzv-backend=etcd --rdzv-endpoint=a:1,b:2", None),
        ("--master-port=7", None),
    ],
)
def test_which_endpoint_a_job_uses(line, endpoint):
    assert config(f"{line} s.py").rendezvous.endpoint == endpoint


@pytest.mark.parametrize(
    "flags",
    [
        "--rdzv-backend=c10d --rdzv-endpoint=[fe80::1%eth0]:29400",
        "--rdzv-backend=etcd --rdzv-endpoint=a,[fe80::1%eth0]",
        "--master-addr=fe80::1",
        "--master-addr=head --local-addr=fe80::1%eth0",
    ],
)
def test_a_link_local_address_is_refused_where_nodes_would_meet_at_it(flags):
    with pytest.raises(UsageError, match=r"cannot meet at fe80::1.* link-local"):
        config(f"--nnodes=2 {flags} s.py")
    assert config(f"{flags} s.py").rendezvous.loopback_only


def test_standalone_jobs_get_a_fresh_id():
    ids = {config(f"{line} --rdzv-id=a s.py").rendezvous.policy.job_id for line in ("", "", "--standalone")}
    assert len(ids - {"a"}) == 3
    assert config("--master-port=7 --rdzv-id=a s.py").rendezvous.policy.job_id == "a"


def test_rendezvous_keys():
    conf = " join_timeout = 9, last_call_timeout=0,close_timeout=8,"
    conf += "keep_alive_interval=2,is_host=No,read_timeout=1,cas_backoff_max_seconds=0.5,x=1"
    made = config(C10D, "--rdzv-conf", conf, "s.py", RECONVENE_TOKEN="t")
    assert made.rendezvous.timeouts == Timeouts(join=9, last_call=0, close=8)
    assert made.rendezvous.policy.heartbeat_timeout == 6
    assert made.rendezvous.hosts_endpoint is False
    assert made.warnings == ("--rdzv-conf: ignoring x",)
    assert config("--nnodes=2 --rdzv-conf=timeout=4 s.py").rendezvous.timeouts.join == 4


@pytest.mark.parametrize("quote", ["'", '"'])
def test_rendezvous_keys_that_are_still_in_their_quotes(quote):
    made = config(f"{C10D} --rdzv-conf {quote}join_timeout=9,close_timeout=8{quote} s.py")
    assert made.rendezvous.timeouts == Timeouts(join=9, close=8)
    assert config(f"{C10D} --rdzv-conf={quote}{quote} s.py") == config(f"{C10D} s.py")


@pytest.mark.parametrize(
    "words",
    [
        "--rdzv-conf=user=me,password=hunter,hunter s.py",
        "--rdzv-conf=password=hunter,user= s.py",
        "--rdzv-conf=user=me password=hunter s.py",
        "--rdzv-endpoint=https://me:hunter@a:2379 s.py",
    ],
)
def test_no_error_shows_a_password(words):
    with pytest.raises(UsageError, match=r"--rdzv-(conf|endpoint)") as caught:
        config(f"--rdzv-backend=etcd --nnodes=2 {words}")
    assert "hunter" not in str(caught.value)


def test_no_warning_shows_a_part_of_a_password():
    made = config("--rdzv-backend=etcd --nnodes=2 --rdzv-conf=user=me,password=a,hunter=2 s.py")
    assert "--rdzv-conf: ignoring 1 unknown key" in made.warnings and "hunter" not in repr(made)


def test_filters_signals_and_the_shutdown_variable():
    made = config(
        "--duplicate-stdout-filters=a,,b,c --signals-to-handle=SIGUSR1,SIGNOPE,SIGKILL "
        "--preload a --preload b.c s.py",
        TORCH_ELASTIC_SHUTDOWN_TIMEOUT="4",
    )
    assert made.spec.duplicate_stdout_filters == ("a,b", "c")
    assert (made.signals, made.shutdown_timeout, made.spec.preload) == ((signal.SIGUSR1,), 4, ("a", "b.c"))
    assert made.warnings == ("--signals-to-handle: cannot handle SIGNOPE, SIGKILL",)


def test_flags_without_effect_are_accepted_and_the_noticeable_ones_say_so():
    assert not config("--monitor-interval=5 --start-method=fork --logs-specs=default s.py").warnings
    assert "has no effect" in config("--event-log-handler=console s.py").warnings[0]


def test_the_exit_barrier_has_a_limit_only_if_the_flag_or_its_variable_gives_one():
    variable = {"TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT": "30"}
    made = [config("s.py"), config("s.py", **variable), config("--exit-barrier-timeout=0 s.py", **variable)]
    assert [each.rendezvous.timeouts.exit_barrier for each in made] == [None, 30, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_token_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "token").write_bytes("s3cret \r\n".encode(encoding))
    made = config(f"{C10D} --token-file=token s.py", RECONVENE_TOKEN="other")
    assert made.rendezvous.credentials.token == b"s3cret"
    assert "s3cret" not in repr(made)


def test_a_token_file_in_utf_16_is_refused(tmp_path):
    (tmp_path / "token").write_text("s3cret", encoding="utf-16")
    with pytest.raises(UsageError, match="--token-file token is UTF-16; save it as UTF-8"):
        config(f"{C10D} --token-file=token s.py")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "no script given"),
        ("missing.py", "cannot find the script 'missing.py'"),
        ("-m s.py", "takes a module's name"),
        ("-m nowhere.train", "no module named 'nowhere.train'"),
        ("-m json.nowhere", "no module named 'json.nowhere'"),
        ("-m email", "no module named 'email' to run"),
        ("--no-python nowhere", "--no-python: cannot find the program"),
        ("--no-python s.py", "chmod +x"),
        ("-m --no-python s", "cannot go with --no-python"),
        ("--nproc-per-nod3=2 s.py", "did you mean --nproc-per-node?"),
        ("--lr 3 s.py", "unknown flag --lr"),
        ("--rdzv x s.py", "could be --rdzv-backend or"),
        ("--nnodes", "expected one argument"),
        ("--nnodes=3:2 s.py", "0 < MIN <= MAX"),
        ("--nproc-per-node=0 s.py", "from 1 to 4096"),
        pytest.param("--nproc-per-node=npu s.py", "torch finds no npu device", marks=pytest.mark.slow),
        ("--max-restarts=-1 s.py", "expected a whole number"),
        ("--shutdown-timeout=nan s.py", "number of seconds"),
        ("--fatal-exit-codes=9-3 s.py", "--fatal-exit-codes='9-3'"),
        ("--fatal-exit-codes=256 s.py", "--fatal-exit-codes='256'"),
        ("--max-backoff=soon s.py", "number of seconds"),
        ("--tee=4 s.py", "--tee='4'"),
        ("--nnodes=2 --node-rank=2 s.py", "must be less than --nnodes=2"),
        ("--nnodes=2 --standalone s.py", "--standalone means one node"),
        ("--nnodes=2 --rdzv-endpoint=head s.py", "expected HOST:PORT"),
        ("--nnodes=2 --master-port=70000 s.py", "0 to 65535"),
        (f"{C10D}:0 s.py", "give it a port"),
        ("--exit-barrier-timeout=-1 s.py", "number of seconds"),
        (f"{C10D} --rdzv-conf=a= s.py", "expected KEY=VALUE"),
        (f"{C10D} --rdzv-conf=is_host=maybe s.py", "is_host='maybe'"),
        (f"{C10D} --rdzv-conf=store_type=file s.py", "not supported"),
        ("--nnodes=2 --rdzv-backend=etcd --rdzv-endpoint=a,b:0 s.py", "no port 0"),
        ("--nnodes=2 --rdzv-backend=etcd --rdzv-endpoint=http://a,https://b s.py", "with and without TLS"),
        ("--nnodes=2 --rdzv-backend=etcd --rdzv-conf=user=me s.py", "needs a password"),
        ("--nnodes=2 --rdzv-backend=etcd --rdzv-conf=cacert=absent s.py", "cannot read --rdzv-conf cacert"),
        ("--nnodes=2 --rdzv-backend=etcd --rdzv-conf=ca_cert=s.py s.py", "expected PEM"),
        ("--rdzv-backend=zk s.py", "expected static, c10d, etcd or etcd-v2"),
        ("--logs-specs=nope s.py", "no such entry point"),
        ("--token-file=s.py s.py", "is empty"),
        ("--token-file=nowhere s.py", "No such file"),
        ("--tls-cert=s.py s.py", "needs both"),
        ("--tls-cert=s.py --tls-ca=s.py s.py", "expected PEM"),
        ("--log-dir=s.py s.py", "not a directory"),
        ("--log-dir=/proc/logs s.py", "cannot write logs in /proc/logs"),
    ],
)
def test_bad_input_gets_one_line_before_anything_starts(line, expected, capsys):
    assert main(["run", *line.split()]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert expected in message
    assert os.listdir() == ["s.py"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"echo", "first line must name"),
        (b"#!/bin/sh\r\n", "Windows line ends"),
        (b"#!/no/sh\n", "'/no/sh' does not"),
    ],
)
def test_a_program_that_the_system_would_not_start(tmp_path, text, expected):
    (tmp_path / "job").write_bytes(text)
    (tmp_path / "job").chmod(0o755)
    with pytest.raises(UsageError, match=expected):
        config("--no-python ./job")


def test_a_working_folder_that_is_gone(tmp_path):
    (tmp_path / "s.py").unlink()
    tmp_path.rmdir()
    with pytest.raises(UsageError, match="no longer exists"):
        config("s.py")


def test_empty_addresses_are_unset_and_a_filter_that_hides_all_gets_a_warning():
    assert config("--nnodes=2 --master_addr= --local-addr= s.py") == config("--nnodes=2 s.py")
    assert "hides all output" in config("--local-ranks-filter=1 s.py").warnings[0]


def test_a_bad_variable_is_named():
    with pytest.raises(UsageError, match="PET_STANDALONE='perhaps': expected true or false"):
        config("s.py", PET_STANDALONE="perhaps")
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        with pytest.raises(UsageError, match=f"needs 2 entries in {name}, .* but it has 1"):
            Environment(config("--virtual-local-rank --nproc-per-node=2 s.py"), {name: "3"})


def test_the_manual_names_every_flag():
    manual = (ROOT / "docs/reference/cli.md").read_text()
    assert [flag.name for flag in FLAGS if f"--{flag.name}`" not in manual] == []
