"""Against a checkout of AMD-AGI/Primus, named by $TORCHEXT_TEST_PRIMUS.

Primus's own scripts and loader run. Docker, srun and torchrun are stand-ins, and Primus's hooks are left out
of the copy, because they install packages and download tokenizers even in a dry run.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.launching import node, write_program
from torchext import runners
from torchext.runners.primus.job import FRAMEWORKS, LAUNCHERS

CHECKOUT = Path(os.environ.get("TORCHEXT_TEST_PRIMUS", ""))
pytestmark = pytest.mark.skipif(not (CHECKOUT / "primus-cli").exists(), reason="needs $TORCHEXT_TEST_PRIMUS")

LOAD = """
import json, sys
from primus.core.config.primus_config import get_module_config, load_primus_config
from primus.core.utils.yaml_utils import nested_namespace_to_dict
loaded = []
for path in sys.argv[1:]:
    config = load_primus_config(path)
    params = get_module_config(config, "pre_trainer").params
    loaded.append([config.exp_root_path, nested_namespace_to_dict(params)])
print(json.dumps(loaded))
"""
STAND_INS = {
    # As in a container, none of the caller's variables gets through.
    "docker": """echo "docker $*"; while [ "$1" != /bin/bash ]; do
        [ "$1" != --env-file ] || while read -r line; do
            [[ $line == *=* ]] && kept+=("$line") || kept+=("$line=${!line}"); done < "$2"; shift
    done; exec env -i PATH="$PATH" HOME="$HOME" ROCM_HOME="$ROCM_HOME" "${kept[@]}" "$@"
    """,
    "srun": 'until [ -f "$1" ]; do shift; done; SLURM_NODELIST=localhost SLURM_JOB_ID=1 exec bash "$@"',
    "torchrun": 'echo "torchrun $*"; env | sed "s/^/seen /"',
}


def load(*paths, cwd):
    environ = {**os.environ, "PYTHONPATH": f"{CHECKOUT}:{os.environ.get('PYTHONPATH', '')}"}
    shown = subprocess.check_output([sys.executable, "-c", LOAD, *paths], env=environ, cwd=cwd, text=True)
    return json.loads(shown.splitlines()[-1])


@pytest.fixture
def system(tmp_path):
    home = tmp_path / "Primus"
    shutil.copytree(CHECKOUT / "runner", home / "runner", ignore=shutil.ignore_patterns("hooks"))
    shutil.copy(CHECKOUT / "primus-cli", home)
    (home / "primus").symlink_to(CHECKOUT / "primus")
    defaults = (home / "runner/.primus.yaml").read_text()
    for device in ("/dev/kfd", "/dev/dri", "/dev/infiniband"):
        defaults = defaults.replace(f'"{device}"', '"/dev/null"')
    (tmp_path / ".primus.yaml").write_text(defaults)
    for name, script in STAND_INS.items():
        write_program(tmp_path / "bin" / name, script, "/bin/bash")  # Primus exports functions
    (tmp_path / "lib").mkdir()  # Primus stops where it finds no ROCm
    homes = {"HOME": str(tmp_path), "ROCM_HOME": str(tmp_path), "PRIMUS_PATH": str(home)}
    return node("mi300x", PATH=f"{tmp_path}/bin:{os.defpath}", **homes)


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_primus_accepts_the_experiment_and_the_command(tmp_path, system, framework, launcher):
    (tmp_path / "my data/text").mkdir(parents=True)
    (pack := tmp_path / "my model.pack").touch()
    (job := tmp_path / "job.yaml").write_text(
        f"name: demo\nframework: {framework}\nmodel: LLAMA3.1_8b\ndata: ./my data/text\nsteps: 50\nlr: 1e-5\n"
        "workspace: my runs\nenv: {MINE: a b, HF_TOKEN: hunter2}\n"
    )
    plan = runners.plan("primus", job=job, launcher=launcher, packs=pack, strict=True, system=system)
    outcome = runners.run(plan)
    log, config = outcome.log.read_text(), plan.directory / "experiment.yaml"
    assert outcome.exit_code == 0, log

    seen = dict(line[5:].partition("=")[::2] for line in log.splitlines() if line.startswith("seen "))
    assert {**plan.environ, "MINE": "a b"}.items() <= seen.items()
    assert [line for line in log.splitlines() if "hunter2" in line] == [
        f"seen {name}=hunter2" for name in seen if name in ("HF_TOKEN", "_TORCHEXT_HF_TOKEN_SECRET")
    ]
    assert seen["HF_TOKEN"] == "hunter2"
    paths = seen["PYTHONPATH"].split(":")
    assert (paths[0], paths[-1]) == (system.environ["PRIMUS_PATH"], str(plan.directory / "python"))
    assert f"train pretrain --config {config}\n" in log.partition("\ntorchrun ")[2]

    # The first only echoes. The second parses and validates the mode's options.
    for position in (1, 2):
        command = [*plan.command[:position], "--dry-run", *plan.command[position:]]
        shown = subprocess.check_output(command, env={**system.environ, **plan.environ}, text=True)
        assert "Dry-run mode: command not executed" in shown

    [[root, params]] = load(config, cwd=tmp_path)
    if framework == "torchtitan":
        assert (params["compile"]["backend"], params["training"]["mock_data"]) == ("multiarch", False)
        assert (params["training"]["steps"], params["optimizer"]["lr"]) == (50, 1e-5)
        assert outcome.checkpoints == Path(params["job"]["dump_folder"], params["checkpoint"]["folder"])
    else:
        assert (params["train_iters"], params["lr"], params["mock_data"]) == (50, 1e-5, False)
        assert outcome.checkpoints == Path(root, "checkpoints")


def test_primus_own_experiments_load_with_only_our_changes(tmp_path, system, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = [
        path
        for framework in FRAMEWORKS
        for path in sorted(CHECKOUT.glob(f"examples/{framework}/configs/MI300X/*-pretrain.yaml"))
    ]
    copies = [tmp_path / f"{index}.yaml" for index in range(len(examples))]
    for example, copy in zip(examples, copies, strict=True):
        plan = runners.plan("primus", job=example, system=system)
        text = plan.files[0].content
        for name, value in plan.environ.items():  # one loader reads all, and their variables' names clash
            monkeypatch.setenv(f"{name}{copy.stem}", value)
            text = text.replace(f"${{{name}}}", f"${{{name}{copy.stem}}}")
        copy.write_text(text)
    assert len(examples) > 20
    pairs = zip(load(*examples, cwd=tmp_path), load(*copies, cwd=tmp_path), strict=True)
    for (their_root, theirs), (our_root, ours) in pairs:
        assert our_root == os.path.abspath(their_root)
        if "training" in theirs:
            theirs["job"]["dump_folder"] = os.path.abspath(theirs["job"]["dump_folder"])
            theirs["compile"].setdefault("backend", "multiarch")
            theirs["training"]["mock_data"] &= ours["training"]["mock_data"]
        assert ours == theirs
