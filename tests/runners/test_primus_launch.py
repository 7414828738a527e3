import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.launching import TORCHEXT, document, node, torchext, write_program
from support.stores import FIXTURES
from torchext import runners
from torchext.errors import TorchextError, UnsupportedError, UsageError
from torchext.runners.primus.document import expand

JOB = "name: demo\nframework: torchtitan\nmodel: llama3.1_8B\ndata: ./data\n"
TURBO, NVTE = "PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32", "NVTE_CK_IS_V3_ATOMIC_FP32"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def values_of(option, plan):
    return [value for name, value in zip(plan.command, plan.command[1:], strict=False) if name == option]


def passed(plan):
    return dict(item.split("=", 1) for item in values_of("--env", plan) if "=" in item)


def stand_ins(tmp_path, script):
    write_program(tmp_path / "bin/primus-cli", script)
    write_program(tmp_path / "bin/srun", "exit 1")
    return {**os.environ, "PATH": f"{tmp_path}/bin:{os.defpath}", "USER": "me", "PRIMUS_PATH": ""}


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("mi300x", {TURBO: "1", NVTE: "1", "NCCL_MIN_NCHANNELS": "112", "GPUS_PER_NODE": "4"}),
        ("mi300a", {TURBO: "1", NVTE: "1", "GPUS_PER_NODE": "4"}),
        ("mi355x", {TURBO: "0", "RCCL_WARP_SPEED_AUTO": "0", "GPUS_PER_NODE": "4"}),
    ],
)
def test_attention_and_rccl_follow_the_gpu(job, gpu, expected):
    variables = passed(runners.plan("primus", job=job, system=node(gpu, 4)))
    assert {name: value for name, value in variables.items() if "TORCHEXT" not in name} == expected


def test_gfx90a_is_refused(job):
    with pytest.raises(UnsupportedError, match="not 8 x mi250"):
        runners.plan("primus", job=job, system=node("mi250"))


def test_under_slurm_the_login_nodes_gpu_is_ignored_and_the_safe_setting_used(job):
    plan = runners.plan("primus", job=job, launcher="slurm", nodes=4, system=node("mi355x"))
    assert plan.command[1:7] == ["slurm", "srun", "-N", "4", "--", "container"]
    assert (passed(plan)[TURBO], passed(plan)[NVTE]) == ("1", "1")


@pytest.mark.parametrize(
    ("gpu", "launcher", "expected"),
    [
        ("mi300x", "direct", "1"),
        ("mi300x", "container", "1"),
        (None, "slurm", "1"),
        ("mi355x", "direct", "0"),
    ],
)
def test_the_images_own_atomics_setting_is_not_taken_for_the_users(job, gpu, launcher, expected):
    plan = runners.plan("primus", job=job, launcher=launcher, system=node(gpu, **{NVTE: "0"}))
    assert {**plan.system.environ, **passed(plan)}[NVTE] == expected
    assert not any(NVTE in warning for warning in plan.warnings)


def test_the_users_variables_win_and_are_passed_in(job):
    job.write_text(JOB + f"env: {{{NVTE}: 0, LD_LIBRARY_PATH: /in/image}}\n")
    system = node("mi300x", CUDA_VISIBLE_DEVICES="4,5", TORCHEXT_ARCHS="mi250", **{TURBO: "0"})
    plan = runners.plan("primus", job=job, launcher="container", system=system)
    theirs = {TURBO: "0", NVTE: "0", "HIP_VISIBLE_DEVICES": "4,5", "TORCHEXT_ARCHS": "mi250"}
    assert {**theirs, "LD_LIBRARY_PATH": "/in/image"}.items() <= passed(plan).items()
    assert "LD_LIBRARY_PATH" not in {**plan.system.environ, **plan.environ}
    assert "finite gradients" in plan.warnings[0]


def test_a_container_is_shown_the_run_the_cache_the_data_and_the_packs(job, tmp_path):
    job.write_text(JOB + "image: mine:1\nvolumes: [/models, '/packs/b.pack:/packs/b.pack']\n")
    plan = runners.plan(
        "primus",
        job=job,
        launcher="container",
        packs=["/packs/a.pack", "/packs/b.pack", "s3://bucket/c.pack"],
        system=node("mi300x", USER="me", DOCKER_IMAGE="other:2"),
    )
    own = [tmp_path / name for name in ("data", "output/default/me/demo", "output/torchext-cache")]
    assert values_of("--volume", plan) == [
        "/models:/models",
        "/packs/b.pack:/packs/b.pack",
        *(f"{path}:{path}" for path in own),
        "/packs/a.pack:/packs/a.pack:ro",
    ]
    assert passed(plan)["TORCHEXT_PACKS"] == "/packs/a.pack,/packs/b.pack,s3://bucket/c.pack"
    assert plan.warnings == ["DOCKER_IMAGE=other:2 wins over the job's image, mine:1"]


@pytest.mark.parametrize("launcher", ["direct", "container", "slurm"])
def test_secrets_reach_the_job_and_no_command_line_or_file(job, launcher):
    job.write_text(
        JOB + "overrides: {token: '${MINE}'}\nenv: {AWS_SECRET_ACCESS_KEY: '${MINE}', PLAIN: text}\n"
    )
    system, pack = node("mi300x", MINE="hunter2"), "https://me:hunter2,@127.0.0.1/a.pack"
    plan = runners.plan("primus", job=job, launcher=launcher, packs=pack, system=system)
    assert "hunter2" not in f"{plan.command} {plan.files} {plan} {plan.to_json()}"
    assert passed(plan)["PLAIN"] == "text"
    seen = at_the_start(plan)
    assert (seen["AWS_SECRET_ACCESS_KEY"], seen["MINE"], seen["TORCHEXT_PACKS"]) == (
        "hunter2",
        "hunter2",
        pack,
    )


def at_the_start(plan):
    """The variables that Primus's hooks get, inside the container if there is one."""
    environ = {**plan.system.environ, **plan.environ}
    for file in plan.files:
        if isinstance(file.content, str):
            file.path.parent.mkdir(parents=True, exist_ok=True)
            file.path.write_text(file.content)
    for listed in values_of("--env-file", plan):
        lines = (line.partition("=") for line in Path(listed).read_text().splitlines())
        environ = {name: value or environ[name] for name, _, value in lines}
    shown = subprocess.check_output(["bash", "-c", "env"], env=environ, text=True, stdin=subprocess.DEVNULL)
    return dict(line.split("=", 1) for line in shown.splitlines())


@pytest.mark.parametrize("launcher", ["direct", "container"])
def test_an_experiments_own_secrets_and_those_of_any_name_are_carried_unseen(tmp_path, launcher):
    key = "9f86d081884c7d659a2feaa0c55ad015"
    (tmp_path / "e.yaml").write_text(
        f"{{workspace: '{tmp_path}/a $b', work_group: g, user_name: u, exp_name: e,"
        "env: {HF_TOKEN: hunter2}, modules: {pre_trainer: {framework: megatron, config: c, model: m,"
        f"overrides: {{hooks: ['https://h/{key}'], pin: 918273, x: '${{A_TOKEN:hunter2}}', lr: 0.1}}}}}}}}"
    )
    (job := tmp_path / "job.yaml").write_text(f"experiment: e.yaml\nenv: {{TRACKER: {key}}}\n")
    system = node("mi300x", WANDB_API_KEY="hunter2", PRIMUS_X=key)
    plan = runners.plan("primus", job=job, launcher=launcher, system=system)
    shown = f"{plan.command} {plan.files} {plan} {plan.to_json()}"
    assert [secret for secret in ("hunter2", key, "918273") if secret in shown] == []
    seen = at_the_start(plan)
    assert (seen["TRACKER"], seen["PRIMUS_X"], seen["WANDB_API_KEY"]) == (key, key, "hunter2")
    tree = yaml.safe_load(expand(plan.files[0].content, seen))
    given = {"hooks": [f"https://h/{key}"], "pin": 918273, "x": "hunter2", "lr": 0.1, "mock_data": False}
    assert (tree["env"], tree["modules"]["pre_trainer"]["overrides"]) == ({"HF_TOKEN": "hunter2"}, given)
    # Primus would put these on Docker's command line.
    assert ("WANDB_API_KEY" in {**plan.system.environ, **plan.environ}) == (launcher == "direct")


@pytest.mark.parametrize(
    "line",
    [
        "env: HF_TOKEN=hunter2",
        "env: {HF_TOKEN=hunter2}",
        "HF_TOKEN=hunter2: 1",
        "env: {PASSWORD: *hunter2}",
        "overrides: {password: !hunter2 x}",
        "env: {URL: 'https://me:hunter2@${UNSET}/'}",
        "overrides: {password: '007', token: hunter2}",
    ],
)
def test_an_error_in_a_job_quotes_no_secret(job, line):
    job.write_text(f"{JOB}{line}\n")
    with pytest.raises(UsageError) as raised:
        runners.plan("primus", job=job, system=node("mi300x"))
    assert "hunter2" not in str(raised.value)


def test_what_is_missing_is_listed(job):
    plan = runners.plan("primus", job=job, launcher="container", system=node(PATH=""))
    assert [lack.what for lack in plan.lacking] == ["primus-cli", "docker or podman on PATH", "an AMD GPU"]


def test_each_run_keeps_its_own_log_and_experiment(job, tmp_path):
    environ = stand_ins(tmp_path, 'echo "attempt $ATTEMPT"; exit 9')
    for attempt in "12":
        job.write_text(JOB + f"steps: 77{attempt}\n")
        arguments = ["run", "primus", job, "--launcher", "slurm", "--arch", "mi300x", "--json"]
        finished = torchext(*arguments, env={**environ, "ATTEMPT": attempt})
        assert finished.returncode == 9
    root = tmp_path / "output/default/me/demo"
    assert document(finished)["checkpoints"] == str(root / "checkpoint")
    for attempt in "12":
        assert f"attempt {attempt}\n" in (root / f"runs/00{attempt}/train.log").read_text()
        assert f"steps: 77{attempt}\n" in (root / f"runs/00{attempt}/experiment.yaml").read_text()


def test_two_plans_for_one_directory_do_not_both_run_and_nodes_do_not_compete(job, tmp_path):
    system = node(**stand_ins(tmp_path, "true"))
    first, second = (runners.plan("primus", job=job, launcher="slurm", system=system) for _ in range(2))
    assert runners.run(first).exit_code == 0
    with pytest.raises(TorchextError, match="runs/001 exists"):
        runners.run(second)
    other = runners.plan("primus", job=job, system=node("mi300x", USER="me", NODE_RANK="3"))
    assert other.directory == first.directory.with_name("001-node3")


def test_the_copy_of_torchext_is_enough_for_a_bare_python(job, tmp_path):
    plan = runners.plan("primus", job=job, launcher="slurm", system=node(**stand_ins(tmp_path, "true")))
    runners.run(plan)
    assert os.path.isdir(plan.environ["TORCHEXT_CACHE_DIR"])
    script = (
        "import importlib.metadata as m, torchext.cli.display, torchext.runners, torchext.bundle;"
        "import fsspec, yaml; print(torchext.__file__, *m.entry_points(group='torch_dynamo_backends').names)"
    )
    shown = subprocess.check_output(
        ["sh", "-c", '. "$0"; exec "$1" -S -c "$2"', plan.directory / "env.sh", sys.executable, script],
        env={},
        cwd=tmp_path,
        text=True,
    )
    assert shown.split() == [str(plan.directory / "python/torchext/__init__.py"), "multiarch"]


def test_the_copy_needs_no_module_that_is_compiled_for_one_python(job, tmp_path):
    plan = runners.plan("primus", job=job, launcher="slurm", system=node(**stand_ins(tmp_path, "true")))
    runners.run(plan)
    for library in (plan.directory / "python").rglob("*.cpython-*.so"):
        library.unlink()
    script = (
        "import sys, torchext.building.forecasts, torchext.store as s; print(s.Pack(sys.argv[1]).kinds())"
    )
    command = [sys.executable, "-S", "-c", script, FIXTURES / "v1.pack"]
    assert b"kernels" in subprocess.check_output(
        command, env={"PYTHONPATH": plan.directory / "python"}, cwd="/"
    )


def test_a_signal_reaches_the_workers_behind_the_script(job, tmp_path):
    worker = "trap 'echo stopped; exit' TERM; echo ready; while :; do sleep 0.05; done"
    environ = stand_ins(tmp_path, f'sh -c "{worker}"\necho unreachable')
    command = [*TORCHEXT, "run", "primus", job, "--launcher", "slurm"]
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        wrapper.terminate()
        assert wrapper.stdout.read() == "stopped\n"
        assert wrapper.wait(60) == 128 + signal.SIGTERM
    assert "stopped\n" in next(Path(tmp_path).rglob("train.log")).read_text()
