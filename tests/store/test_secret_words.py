"""Of what a user typed, a pack and a plan hold only what plainly is no secret."""

import base64
import json
import random
import shlex
import string
import uuid
import zipfile
from dataclasses import replace

import pytest

from support.stores import BUILDS, cli
from torchext import runners
from torchext.building.sources import contribution_of
from torchext.cli.main import main
from torchext.redaction import redact_command
from torchext.rehearsal.command import Command
from torchext.store import Pack, write_pack
from torchext.store.provenance import COMMAND, Contribution
from torchext.targets import PROFILES
from torchext.workloads import SourceOptions, parse_source

# Where even a password that reads like any word must be withheld.
NAMED = [
    "+logger.wandb.key=%s", "--env=HF_TOKEN=%s", """'{"api_key": "%s"}'""", "'Authorization: Bearer %s'",
    "--auth %s", "'export A=1; HF_TOKEN=%s python x.py'", "-p%s", "-p %s", "--password %s", "--db-pass=%s",
    "-u me:%s", "me:%s", "postgres://me:%s@db/x", "https://host/x?sig=%s", "env PGPASSWORD=%s python x.py",
    "sh -c 'cd /tmp && x --hf-token %s'", "bash -lc 'wandb login %s; python x.py'", "--api-key one %s",
    """--config '{"db": {"auth": ["me", "%s"]}}'""", "--args pretrained=gpt2,token=%s", "--accessToken %s",
    "--set wandb.api_key %s", "'db={user:me,password:%s}'", "'Server=db;Pwd=%s'", "--prompt 'my word is %s'",
    "-H X-Api-Key:%s", """--args '["--token", "%s"]'""", "--flags '--fast --secret %s'",
    "AWS_ACCESS_KEY_ID=%s", "--password '$%s'", "'[1] # %s'",
    """python -c 'login("%s")'""", "git+https://%s@host/a.git", "--token=-%s", "--token -%s",
]  # fmt: skip
UNNAMED = [
    "%s", "--x %s", "--x=%s", "-x%s", "--%s", "X=%s", "%s=1", "https://hooks.invalid/services/T0/%s", "/%s",
    "/tmp/%s/x", "--eos_token %s", """'{"x": ["%s"]}'""", """'{"%s": 1}'""", "sh -c 'x %s'", "a,%s",
    "org/%s",
]  # fmt: skip
ORDINARY = [
    "torchrun --nnodes 128 --nproc-per-node=8 --rdzv-backend c10d --rdzv-endpoint h-1.local:29500 train.py",
    "python -u -m pkg.train --master_addr 10.0.0.1 --init tcp://[::1]:29500 env:// --device cuda:0 -p 8080",
    "vllm serve meta-llama/Llama-3.1-8B-Instruct --max-model-len 8192 --max-num-batched-tokens 4096 -O3",
    """vllm serve Qwen/Qwen3-235B-A22B-FP8 --tokenizer X --compilation-config '{"level": 3}' -pp 2 -tp 8""",
    """x '{"cudagraph_capture_sizes": [1, 2], "custom_ops": ["+rms_norm"], "pass_config": {"fuse": true}}'""",
    "x HuggingFaceTB/SmolLM2-135M mistralai/Mixtral-8x7B-v0.1 TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "x RedHatAI/DeepSeek-R1-Distill-Llama-70B-quantized.w4a16 fp8_e4m3fnuz Qwen/QwQ-32B",
    "x llama4_17Bx128E-fp8.yaml Qwen2ForCausalLM GPT2LMHeadModel",
    "x model.lr=3e-4 +trainer.devices=[0,1] ~callbacks ++seed=123456 +optim@model.optim=adamw out=${run.dir}",
    "x --eos_token '<|im_end|>' --pad_token '[PAD]' --bos_token '' --text_key text --tokenizer_name gpt2",
    "x --pad_token_id 2 --num_key_value_heads 8 --use_auth_token --token True --hf-token-file ~/.hf_token",
    "x --data s3://bucket/c4/en/*.json.gz --split 'train[:10%]' --train-tokens 300000000000 --lr -1.5e-4",
    "x --out '/d/my runs/2026-01-31_12-00-00/résumé' --betas '(0.9, 0.95)' --blend '0.3 /d/a 0.7 /d/b'",
    "env CUDA_VISIBLE_DEVICES=0,1 PYTORCH_HIP_ALLOC_CONF=expandable_segments:True PATH=/opt/bin:/bin a.py:f",
    """bash -c 'cd /work && HF_TOKEN=$HF_TOKEN python train.py --steps 3 2>&1 | tee "$OUT/log.txt"'""",
    f"x --revision {'0e9e39f249' * 4} --image rocm/primus:v25.9 --model-class LlamaForSequenceClassification",
]


def drawn(chance):
    """Keys as services issue them."""

    def text(letters, count):
        return "".join(chance.choices(letters, k=count))

    mixed = string.ascii_letters + string.digits
    return [
        chance.randbytes(16).hex(),
        str(uuid.UUID(int=chance.getrandbits(128))),
        base64.b64encode(chance.randbytes(30)).decode(),
        "/".join(text(mixed, 10) for _ in range(4)),
        base64.urlsafe_b64encode(chance.randbytes(32)).decode(),
        "hf_" + text(string.ascii_letters, 34),
        "sk-proj-" + text(mixed + "-_", 48),
        "AKIA" + text(string.ascii_uppercase + "234567", 16),
        text(string.digits, 24),
    ]


def pack_of(path, *made):
    made = [replace(each, profile=PROFILES["mi300x"].identity) for each in made]
    write_pack(path, [], software=BUILDS, profiles=["mi300x"], contributions=made)
    return path


def held(path):
    with zipfile.ZipFile(path) as pack:
        return b"".join(map(pack.read, pack.namelist())).decode("latin-1")


def test_no_secret_reaches_a_pack_or_a_plan_however_it_is_typed(tmp_path):
    chance = random.Random(0)
    cases = [(form, secret) for form in NAMED for secret in ("swordfish", "hunter2", "918273")]
    cases += [(form, secret) for form in NAMED + UNNAMED for _ in range(2) for secret in drawn(chance)]
    commands = [["env", *shlex.split(form % secret)] for form, secret in cases]
    made = [contribution_of(Command(tuple(words))) for words in commands]
    for secret in drawn(chance):
        options = SourceOptions.parse(options={"x": secret}, train=True, optimizer=f"SGD(x={secret!r})")
        made.append(contribution_of(parse_source(f"hf:me/{secret}", options)))
        cases.append(("a model's name and flags", secret))
    plans = [runners.Plan(runners.System(), words) for words in commands]
    shown = held(pack_of(tmp_path / "p", *made)) + "".join(f"{plan}{plan.to_json()}" for plan in plans)
    if any(secret[-12:] in shown for secret in {secret for _, secret in cases}):
        labels = zip(cases, made, strict=True)
        pytest.fail(str([each.label for (_, secret), each in labels if secret[-12:] in each.label]))


@pytest.mark.parametrize("line", ORDINARY)
def test_an_ordinary_command_stays_whole(line):
    assert redact_command(shlex.split(line)) == shlex.split(line)


def test_a_path_may_have_any_name_as_far_as_it_exists(tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots" / ("0e9e39f249" * 4)
    words = ["x", str(snapshot), f"--out={snapshot}/new/run1"]
    assert redact_command(words) == ["x", "***", "--out=***"]
    snapshot.mkdir(parents=True)
    assert redact_command(words) == words
    pack = pack_of(tmp_path / "p", contribution_of(Command(tuple(words))))
    snapshot.rmdir()  # as on a machine that only merges
    assert Pack(pack).manifest.origin.contributions[0].source == shlex.join(words)


def test_recorded_words_are_in_the_pack_and_in_nothing_that_is_printed(tmp_path, capsys):
    made = contribution_of(Command(("env", "--token", "swordfish")), record_command=True)
    pack, other, merged = pack_of(tmp_path / "p", made), pack_of(tmp_path / "q"), tmp_path / "merged"
    for words in (["inspect", pack], ["verify", pack], ["pack", "diff", other, pack]):
        main(list(map(str, words)))
        main([*map(str, words), "--json"])
    shown = "".join(capsys.readouterr()) + str(cli(capsys, "pack", "merge", pack, other, "-o", merged))
    assert ("swordfish" in shown, "holds the words shown as ***" in shown) == (False, True)
    assert "swordfish" in held(merged)


def test_a_pack_cannot_show_one_command_and_hold_another():
    document = Contribution(COMMAND, "python train.py").to_json() | {"typed": ["rm -r data"]}
    assert Contribution.from_json(document).label == "-- rm -r data"


def test_an_earlier_releases_words_can_be_run_and_reach_no_new_pack(tmp_path):
    old = Contribution.from_json(Contribution(COMMAND, "env --auth swordfish").to_json())
    assert (old.label, old.as_typed().source) == ("-- env --auth '***'", "env --auth swordfish")
    assert "swordfish" not in held(pack_of(tmp_path / "p", old)) + json.dumps(old.to_json())
