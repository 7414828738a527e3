"""From a job, or an existing experiment, to the experiment that Primus is given."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchext.errors import UsageError, did_you_mean, nearest
from torchext.redaction import redact_value
from torchext.runners.primus.document import Tree, expand, flatten, merge, nest, read_tree
from torchext.runners.primus.job import FRAMEWORKS, Job
from torchext.runners.primus.presets import preset_file, read_defaults, spell_model

_ROOT_KEYS = ("workspace", "work_group", "user_name", "exp_name")
_STAGES = {"pre_trainer": "pretrain", "post_trainer": "posttrain"}
_MEGATRON_WARMUP = 40  # steps, in Primus's preset; Megatron refuses a run that is no longer

# What each framework calls the job's keys.
_NAMES = {
    "torchtitan": {
        "mock_data": "training.mock_data",
        "steps": "training.steps",
        "micro_batch_size": "training.local_batch_size",
        "global_batch_size": "training.global_batch_size",
        "seq_len": "training.seq_len",
        "lr": "optimizer.lr",
        "checkpoint_interval": "checkpoint.interval",
    },
    "megatron": {
        "mock_data": "mock_data",
        "steps": "train_iters",
        "micro_batch_size": "micro_batch_size",
        "global_batch_size": "global_batch_size",
        "seq_len": "seq_length",
        "lr": "lr",
        "checkpoint_interval": "save_interval",
    },
}
_DATA = {"torchtitan": ("training.dataset_path", "training.dataset"), "megatron": ("train_data_path",)}
# Settings that may name a path outside the workspace. Megatron's data sets are named by a prefix.
_PATHS = ("training.dataset_path", "model.hf_assets_path", "checkpoint.initial_load_path", "load")
_PREFIXES = ("data_path", "train_data_path", "valid_data_path", "test_data_path", "tokenizer_model")


@dataclass
class Experiment:
    tree: Tree
    module: str
    environ: Mapping[str, str]
    defaults: Tree = field(default_factory=dict)  # the presets' settings, where Primus is installed
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def trainer(self) -> Tree:
        trainer: Tree = self.tree["modules"][self.module]
        return trainer

    @property
    def stage(self) -> str:
        return _STAGES[self.module]

    @property
    def root(self) -> Path:
        return Path(*(self.tree[key] for key in _ROOT_KEYS))

    @property
    def checkpoints(self) -> Path | None:
        if self.trainer["framework"] == "megatron":  # Primus replaces any `save` with this
            return None if self.get("save") is None else self.root / "checkpoints"
        if not self.is_on("checkpoint.enable"):
            return None
        return Path(self.get("job.dump_folder"), str(self.get("checkpoint.folder") or "checkpoint"))

    @property
    def outputs(self) -> list[Path]:
        """The directories that training writes to."""
        return [Path(path) for path in (self.root, self.get("job.dump_folder"), self.checkpoints) if path]

    @property
    def inputs(self) -> list[Path]:
        """The files and directories that training reads, where they are named by absolute paths."""
        paths = []
        for key in (*_PATHS, *_PREFIXES):
            value = self.get(key)
            words = value if isinstance(value, list) else str(value).split() if key in _PREFIXES else [value]
            named = [Path(expand(str(word), self.environ)) for word in words]
            paths += [path.parent if key.endswith("data_path") else path for path in named]
        return [path for path in paths if path.is_absolute()]

    def overridden(self) -> Tree:
        return flatten(self.trainer["overrides"])

    def get(self, key: str) -> Any:
        """A setting by its dotted name, as Primus will see it."""
        value = (flatten(self.defaults) | self.overridden()).get(key)
        return expand(value, self.environ) if isinstance(value, str) else value

    def is_on(self, key: str) -> bool:
        value = self.get(key)
        if str(value).lower() not in ("true", "1", "false", "0", "none"):
            raise UsageError(f"{key} is {redact_value(key, str(value))!r}", hint="write true or false")
        return str(value).lower() in ("true", "1")

    def set(self, dotted: Tree) -> None:
        self.trainer["overrides"] = merge(self.trainer["overrides"], nest(dotted))


def make_experiment(job: Job, presets: Path | None, environ: Mapping[str, str], cwd: Path) -> Experiment:
    experiment = _read(job.experiment, environ, cwd) if job.experiment else _from_job(job, environ)
    trainer = experiment.trainer
    trainer["overrides"] = merge(trainer["overrides"], job.overrides)
    if presets:
        trainer["model"] = spell_model(presets, trainer["framework"], trainer["model"])
        experiment.defaults = read_defaults(
            presets, trainer["framework"], trainer["config"], trainer["model"], environ
        )
        _check_overrides(experiment, job.overrides)
    _settle_data(experiment, job)
    if trainer["framework"] == "torchtitan":
        _settle_torchtitan(experiment, cwd)
    if experiment.checkpoints is None:
        experiment.warnings.append("this experiment saves no checkpoints")
    return experiment


def _from_job(job: Job, environ: Mapping[str, str]) -> Experiment:
    assert job.framework and job.model
    trainer = {"framework": job.framework, "config": "pre_trainer.yaml", "model": preset_file(job.model)}
    tree = {
        "workspace": str(job.workspace),
        "work_group": environ.get("PRIMUS_TEAM") or "default",
        "user_name": next(filter(None, map(environ.get, ("PRIMUS_USER", "USER", "LOGNAME"))), "user"),
        "exp_name": job.name,
        "modules": {"pre_trainer": {**trainer, "overrides": {}}},
    }
    experiment = Experiment(tree, "pre_trainer", environ)
    given = {name: getattr(job, key) for key, name in _NAMES[job.framework].items()}
    experiment.set({name: value for name, value in given.items() if value is not None})
    if job.framework == "torchtitan":
        experiment.set(
            {"job.dump_folder": str(experiment.root), "checkpoint.enable": True, "compile.enable": True}
        )
        if job.data:
            experiment.set({"training.dataset_path" if "/" in job.data else "training.dataset": job.data})
        return experiment
    # A second start resumes, as TorchTitan's does. The preset would start over and overwrite.
    checkpoints = str(experiment.root / "checkpoints")
    experiment.set({"save": checkpoints, "load": checkpoints, "finetune": False})
    if job.data:
        experiment.set({"train_data_path": [job.data]})
    if job.steps and job.steps <= _MEGATRON_WARMUP:
        experiment.set({"lr_warmup_iters": job.steps // 10})
    return experiment


def _read(path: Path, environ: Mapping[str, str], cwd: Path) -> Experiment:
    """An existing experiment, with the values that decide its places and its trainer filled in."""
    tree = read_tree(path, environ)
    _fill_in(tree, _ROOT_KEYS, str(path), environ)
    tree["workspace"] = os.path.abspath(cwd / tree["workspace"])
    modules = _section(tree, ("modules",), str(path))
    module = _section(tree["modules"], tuple(_STAGES), f"{path}: modules")
    trainer, where = tree[modules][module], f"{path}: modules.{module}"
    _fill_in(trainer, ("framework", "config", "model"), where, environ)
    trainer["framework"] = trainer["framework"].lower()
    if trainer["framework"] not in FRAMEWORKS:
        raise UsageError(
            f"{where} has the framework {trainer['framework']!r}", hint=f"use {' or '.join(FRAMEWORKS)}"
        )
    if trainer.get("overrides") is None:
        if typo := next((key for key in trainer if key != "overrides" and _is_like(key, "overrides")), None):
            raise UsageError(f"{where} has the unknown key {typo!r}", hint="did you mean overrides?")
        trainer["overrides"] = {}
    _section(trainer, ("overrides",), where)
    return Experiment(tree, module, environ)


def _section(tree: Tree, names: tuple[str, ...], where: str) -> str:
    for name in names:
        if isinstance(tree.get(name), dict):
            return name
    raise _lacks(tree, names[0], where, "section")


def _fill_in(tree: Tree, keys: tuple[str, ...], where: str, environ: Mapping[str, str]) -> None:
    for key in keys:
        if not isinstance(tree.get(key), str | int | float) or not expand(str(tree[key]), environ):
            raise _lacks(tree, key, where, "value")
        tree[key] = expand(str(tree[key]), environ)


def _lacks(tree: Tree, key: str, where: str, kind: str) -> UsageError:
    typo = next((other for other in tree if other != key and _is_like(other, key)), None)
    return UsageError(
        f"{where} lacks a {kind} for {key}", hint=f"it has {typo!r}; did you mean {key}?" if typo else None
    )


def _is_like(key: object, meant: str) -> bool:
    known = (*_ROOT_KEYS, *_STAGES, "modules", "framework", "config", "model", "overrides")
    return nearest(str(key).lower(), known) == meant


def _check_overrides(experiment: Experiment, overrides: Tree) -> None:
    """A warning and no error, because the frameworks have settings that no preset lists."""
    known = {*flatten(experiment.defaults), "compile.backend"}
    for key in sorted(flatten(overrides).keys() - known):
        warning = f"no preset has the override {key}, and Primus ignores keys that it does not know"
        experiment.warnings.append("; ".join(filter(None, [warning, did_you_mean(key, known)])))


def _settle_data(experiment: Experiment, job: Job) -> None:
    """Mock data is TorchTitan's default in Primus. Here it needs the user's word."""
    framework, given = experiment.trainer["framework"], experiment.overridden()
    key = _NAMES[framework]["mock_data"]
    mock = key in given and experiment.is_on(key)
    experiment.set({key: mock})
    has_data = any(given.get(name) for name in _DATA[framework])
    if mock and job.data:
        raise UsageError("the job names data and asks for mock data too", hint="keep one")
    if mock:
        experiment.warnings.append("this run trains on mock data, as its file asks")
    elif not job.experiment and not has_data:
        raise UsageError("the job names no data", hint="add 'data: PATH', or 'mock_data: true' for a trial")
    elif framework == "megatron" and not has_data:
        experiment.warnings.append("train_data_path is not set, so Primus will download BookCorpus")
    elif key not in given and job.experiment and framework == "torchtitan":
        experiment.warnings.append(f"{key} is set to false; Primus alone would train on mock data")


def _settle_torchtitan(experiment: Experiment, cwd: Path) -> None:
    # A container starts in another directory, so a relative folder would move.
    folder = str(experiment.get("job.dump_folder") or "outputs")
    experiment.set({"job.dump_folder": os.path.abspath(cwd / folder)})
    if experiment.get("compile.backend") is None:
        experiment.set({"compile.backend": "multiarch"})
    elif (backend := experiment.get("compile.backend")) not in ("multiarch", "inductor"):
        experiment.notes.append(f"compile.backend stays {backend}, so kernels are served, and graphs are not")
