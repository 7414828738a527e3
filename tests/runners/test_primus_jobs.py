"""Job files and experiments, down to the experiment that is written."""

import re
from pathlib import Path

import pytest
import yaml

from support.launching import node, write_program
from torchext import runners
from torchext.errors import UsageError

EXAMPLE = Path(__file__).parents[2] / "examples/primus_job.yaml"
JOB = "name: demo\nframework: torchtitan\nmodel: llama3.1_8B\n"
EXPERIMENT = """\
work_group: ${TEAM:amd}
user_name: me
exp_name: old
workspace: ./out
modules:
  pre_trainer:
    framework: torchtitan
    config: pre_trainer.yaml
    model: llama3.1_8B.yaml
"""


@pytest.fixture
def plan_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan_of(text, **environ):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return runners.plan("primus", job="job.yaml", system=node("mi300x", USER="me", **environ))

    return plan_of


def written(plan):
    return yaml.safe_load(plan.files[0].content)


def overrides(plan):
    return written(plan)["modules"]["pre_trainer"]["overrides"]


def test_a_torchtitan_job_compiles_with_multiarch_and_saves_checkpoints(plan_of):
    plan, root = plan_of(EXAMPLE.read_text()), "/shared/runs/default/me/llama-8b"
    assert overrides(plan) == {
        "training": {
            "steps": 1000,
            "local_batch_size": 4,
            "seq_len": 8192,
            "dataset_path": "/data/c4",
            "mock_data": False,
        },
        "optimizer": {"lr": 0.0003},
        "checkpoint": {"interval": 500, "enable": True},
        "job": {"dump_folder": root},
        "compile": {"enable": True, "backend": "multiarch"},
        "activation_checkpoint": {"mode": "selective"},
    }
    assert plan.checkpoints == Path(root, "checkpoint")


def test_a_megatron_job_has_flat_keys_and_resumes(plan_of, tmp_path):
    plan = plan_of(JOB.replace("torchtitan", "megatron") + "data: text.idx\nsteps: 20\n")
    assert plan.checkpoints == tmp_path / "output/default/me/demo/checkpoints"
    assert overrides(plan) == {
        "train_iters": 20,
        "lr_warmup_iters": 2,
        "train_data_path": [str(tmp_path / "text")],
        "mock_data": False,
        "save": str(plan.checkpoints),
        "load": str(plan.checkpoints),
        "finetune": False,
    }


def test_data_is_a_data_sets_name_unless_it_is_a_directory(plan_of, tmp_path):
    assert overrides(plan_of(JOB + "data: c4"))["training"]["dataset"] == "c4"
    (tmp_path / "c4").mkdir()
    assert overrides(plan_of(JOB + "data: c4"))["training"]["dataset_path"] == str(tmp_path / "c4")


def test_mock_data_needs_the_users_word(plan_of):
    for text in (JOB, JOB + "mock_data: no\n"):
        with pytest.raises(UsageError, match="names no data"):
            plan_of(text)
    with pytest.raises(UsageError, match="mock data too"):
        plan_of(JOB + "data: c4\noverrides: {training.mock_data: true}\n")
    plan = plan_of(JOB + "mock_data: true\n")
    assert overrides(plan)["training"]["mock_data"] is True
    assert "trains on mock data" in plan.warnings[0]
    assert overrides(plan_of(EXPERIMENT))["training"]["mock_data"] is False
    by_variable = EXPERIMENT + "    overrides: {training: {mock_data: '${MOCK:false}'}}\n"
    assert overrides(plan_of(by_variable))["training"]["mock_data"] is False
    assert overrides(plan_of(by_variable, MOCK="True"))["training"]["mock_data"] is True


def keys_changed(change):
    return lambda text: re.sub(r"(?m)^( *)(\w+):", lambda key: f"{key[1]}{change(key[2])}:", text)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(": ", "  :   ").replace("\n", "  \n\n"),
        lambda text: text.replace(": ", ":\N{NO-BREAK SPACE}"),
        lambda text: text.replace("torchtitan", "TorchTitan").replace("launcher: slurm", "launcher: SLURM"),
        lambda text: text.replace("1000", '"1e3"').replace("3e-4", "0.0003").replace("8B", "8B.yaml"),
        lambda text: text.replace("checkpoint:\n    mode", "checkpoint.mode"),
        keys_changed(str.upper),
        keys_changed(lambda key: key.replace("_", " ").title()),
        keys_changed(lambda key: key.replace("_", "-")),
    ],
)
def test_a_job_saved_another_way_gives_the_same_plan(plan_of, save):
    text = EXAMPLE.read_text()
    assert save(text) != text
    assert plan_of(save(text)).to_json() == plan_of(text).to_json()


def test_values_are_read_as_typed(plan_of):
    plan = plan_of(
        "name: 007\nframework: megatron\nmodel: m\nmock_data: on\nlauncher: slurm\nslurm: [-t, 4:00:00]\n"
        "env: {A: off, B: 1.10, C: }\noverrides: {min_lr: 1e-5, split: '1e5', conv_L_cache: 3}\n"
    )
    assert written(plan)["exp_name"] == "007"
    assert {"4:00:00", "A=off", "B=1.10", "C="} <= set(plan.command)
    assert {"min_lr": 1e-5, "split": "1e5", "conv_L_cache": 3}.items() <= overrides(plan).items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (JOB + "setps: 5", r"(?s)line 4: unknown key 'setps'.*did you mean steps\?"),
        (JOB + "steps: 1\nSteps: 2", "line 5: steps is given twice"),
        (JOB + "steps: 1,000", "line 4: steps is '1,000': expected a whole number"),
        (JOB + "steps: 0", "above 0"),
        (JOB + "steps: " + "9" * 400, "whole number"),
        (JOB + "lr: 0,0003", "line 4: lr is '0,0003'"),
        (JOB + "launcher: slrum", "did you mean slurm"),
        (JOB + "overrides:\n\tlr: 1", r"(?s)line 5.*not tabs"),
        (JOB + "overrides: [a]", "line 4: overrides: expected indented"),
        (JOB + "overrides: {a.b: 1, a: {b: 2}}", "a.b is given twice"),
        (JOB + "overrides: &a {b: *a}", "aliases"),
        (JOB + "overrides: {a: !!python/name:os.system }", "not valid YAML"),
        (JOB + "data: ${NOWHERE}/c4", "needs the variable NOWHERE"),
        (JOB + "env: {TORCHEXT_PACKS: a}", "--pack"),
        (JOB + "experiment: e.yaml", "already decides name, framework, model"),
        (JOB + "data: c4\nnodes: 2", "--launcher slurm"),
        (JOB + "data: c4\nworkspace: it's", "cannot be given a path"),
        (JOB.replace("demo", "../up"), "names a directory"),
        (JOB.encode() + b"# caf\xe9", "line 4: this is not UTF-8"),
        ("name: a", "lacks framework, model"),
        ("", "it is empty"),
        ("- a", "key: value"),
        ("experiment: gone.yaml", "gone.yaml cannot be read"),
        ("extends: job.yaml", "extends itself"),
        (EXPERIMENT.replace("work_group", "workgroup"), "it has 'workgroup'; did you mean work_group"),
        (EXPERIMENT.replace("pre_trainer:", "Pre_Trainer:"), "did you mean pre_trainer"),
        (EXPERIMENT + "    overides: {a: 1}", "did you mean overrides"),
        (EXPERIMENT.replace("torchtitan", "maxtext"), "torchtitan or megatron"),
    ],
)
def test_a_wrong_file_is_an_error_that_names_the_cause(plan_of, text, cause):
    with pytest.raises(UsageError, match=cause):
        plan_of(text)


def test_an_experiment_keeps_its_settings_and_its_checkpoint_folder(plan_of, tmp_path):
    (tmp_path / "base.yaml").write_text(EXPERIMENT)
    plan = plan_of(
        "extends: base.yaml\nmodules:\n  pre_trainer:\n    overrides:\n      key: ${SECRET}\n"
        "      compile: {backend: inductor}\n      checkpoint: {enable: true, folder: saved}\n",
        TEAM="ours",
    )
    assert plan.directory == tmp_path / "out/ours/me/old/runs/001"
    assert plan.checkpoints == tmp_path / "outputs/saved"
    assert (overrides(plan)["key"], overrides(plan)["compile"]) == ("${SECRET}", {"backend": "inductor"})


def test_an_experiment_that_saves_nothing_has_no_checkpoint_directory(plan_of):
    plan = plan_of(EXPERIMENT)
    assert plan.checkpoints is None
    assert "this experiment saves no checkpoints" in plan.warnings


def test_names_are_checked_against_the_installed_presets(plan_of, tmp_path):
    home = write_program(tmp_path / "Primus/primus-cli", "").parent
    for name, text in {"models": "llama3.1_8B.yaml", "modules": "pre_trainer.yaml"}.items():
        (home / "primus/configs" / name / "torchtitan").mkdir(parents=True)
        (home / "primus/configs" / name / "torchtitan" / text).write_text("training: {max_norm: 1}")
    job = JOB.lower() + "data: c4\noverrides: {training.maxnorm: 2}"
    plan = plan_of(job, PRIMUS_PATH=str(home))
    assert written(plan)["modules"]["pre_trainer"]["model"] == "llama3.1_8B.yaml"
    assert plan.warnings[0].endswith("did you mean training.max_norm?")
    with pytest.raises(UsageError, match=r"did you mean llama3\.1_8B\.yaml"):
        plan_of(job.replace("8b", "9b"), PRIMUS_PATH=str(home))
