"""What counts as a secret, how it is hidden, and whether the commands that stand in for it still work."""

import json
import logging
import os
import shlex
import shutil
import subprocess
from urllib.parse import quote, quote_plus

import pytest
from driving import ROOT

import sweepgrad
from sweepgrad.analysis.verdicts import without_secrets
from sweepgrad.config.overrides import parse
from sweepgrad.config.tree import resolved
from sweepgrad.folder.hiding import RoundSecrets
from sweepgrad.folder.round import Round
from sweepgrad.secrets import secret_files
from sweepgrad.secrets.hidden import Secrets
from sweepgrad.spec.values import as_override

S = "Zq7xW2mK9vTb4LpR"
AWKWARD = "p@ss w'rd\"/é\\&9"


def shown(script):
    return Secrets({}, {"script": script}).hide(script)


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"--{name} {S}" for name in ("hf_token", "token", "use_auth_token", "wandbKey", "key", "hub-token")),
        *(f"{name}={S}" for name in ("--api-key", "db.password", "+db.pass", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY")),
        f"""--config '{{"db": {{"password": "{S}", "port": 5}}}}'""",
        f"""--config='{{"api_keys": ["{S}"]}}'""",
        f"--opts 'db={{user:me,password:{S}}}'",
        f"--model_args pretrained=gpt2,token={S},dtype=half",
        f"\"db.password='{S}'\"",
        f"--db 'Server=x;Password={S};Port=5'",
        f"--extra '--lr 1 --token {S}'",
        f"--db postgres://me:{S}@db/runs",
        f"--repo https://{S}@git.invalid/x.git",
        f"--data 'https://b.invalid/x?sv=2024&sig={S}&se=5'",
        f"--data https://b.invalid/x?X-Amz-Signature={S}",
        f"--header 'Authorization: Bearer {S}'",
        f"--header 'X-Api-Key: {S}'",
        *(f"{prefix}{S}" for prefix in ("hf_", "--x=sk-proj-", "ghp_", "glpat-")),
    ],
)
def test_a_secret_is_found_and_nothing_else_is_lost(arguments):
    script = f"train.py {arguments} --lr 3"
    start, _, end = shown(script).partition("<hidden:")
    assert S not in start + end and script.startswith(start) and script.endswith(end.partition(">")[2])
    assert len(script) - len(start) - len(end.partition(">")[2]) <= len(f"sk-proj-{S}")


def test_what_only_sounds_like_a_secret_stays():
    script = (
        "train.py --tokenizer gpt2 --tokenizer_name EleutherAI/gpt-neox-20b --max_tokens 512 --pad_token '[PAD]' "
        "--eos_token '</s>' --unk_token unknown --token_dropout 0.1 --sort_key length --metric_key eval_top1_accuracy "
        "--max_new_tokens=100000 --use_auth_token --seed 1 --token_file ~/.hf --credentials gcp.json --key q_proj "
        "--password {seed} --eos_token_id 50256 --instance_token sks --pin_memory true --num_passes 2 --author me "
        "--data https://host.invalid:8080/a?split=train --revision 0123456789abcdef0123456789abcdef01234567 "
        "--model hf_internal_testing --task-name mask-language-modelling-2 --prompt 'Basic training of a Token model'"
    )
    assert shown(script) == script


def test_a_password_with_braces_is_hidden_as_it_was_typed_and_as_the_script_got_it():
    secrets = Secrets({}, {"script": "train.py --password 'p4${{x}}s' --db_pass 'q5${y}s' --token '${THEIRS}'"})
    assert secrets.hide("p4${x}s q5${y}s ${THEIRS}") == "<hidden:PASSWORD> <hidden:DB_PASS> ${THEIRS}"


def test_a_secret_before_the_script_is_not_quoted_in_the_refusal(run):
    error = run("audit", f"--hf_token={S}", "train.py")[2]
    assert "unrecognized arguments: --hf_token=<hidden:HF_TOKEN>" in error


def test_a_secret_is_hidden_in_each_spelling_and_when_cut_off():
    secrets = Secrets({"A": AWKWARD, "B": S})
    spellings = (str, repr, ascii, json.dumps, shlex.quote, as_override, quote, quote_plus, lambda t: repr(t.encode()))
    for spelled in [*(spell(AWKWARD) for spell in spellings), json.dumps(repr(AWKWARD))]:
        assert secrets.hide(f"got {spelled}.").replace("'", "").replace('"', "").replace("b<", "<") == "got <hidden:A>."
    assert secrets.hide([f"ends {S[:10]}", f"{S[5:]} starts"]) == ["ends <hidden:B>", "<hidden:B> starts"]


def test_a_short_password_garbles_neither_names_nor_figures():
    secrets = Secrets({}, {"script": "train.py --password train --db_pass 12", "task_args": {"secret": 1234}})
    error = {"traceback": "train.py, line 12: ['--password', 'train', '--db_pass', '12'] 0.12345", "log": "train"}
    fields = without_secrets({"error": error, "notes": ["They train on 1234 examples."], "loss": 1234}, secrets)
    hidden = "train.py, line 12: ['--password', '<hidden:PASSWORD>', '--db_pass', '<hidden:DB_PASS>'] 0.12345"
    assert fields == {"error": error | {"traceback": hidden}, "notes": ["They train on 1234 examples."], "loss": 1234}


@pytest.mark.parametrize(
    ("line", "is_secret"),
    [
        (f'load(name, token="{S}")', True),
        (f"os.environ['HF_TOKEN'] = '{S}'", True),
        (f'wandb.login(key="{S}")', True),
        (f'login("{S}")', True),
        (f'cut_short(password="{S}', True),
        (f'os.environ.get("API_KEY", "{S}")', True),
        (f'password: str = "{S}"', True),
        (f"loss.backward()  # hf_{S}", True),
        ("load(name, token=args.hf_token, password=get(1), key=fn2)", False),
        ('ids = batch["token"], batch["label"]; tokenizer.pad_token = "<pad>"', False),
        ("error: argument --password: expected one argument; the token is invalid", False),
        ("usage: train.py [--hf_token HF_TOKEN] [--api-key API_KEY]", False),
    ],
)
def test_a_secret_in_the_users_code_or_output(line, is_secret):
    fields = {"causes": [{"lines": [{"site": "train.py:3", "text": line}]}]}
    text = without_secrets(fields, Secrets({}))["causes"][0]["lines"][0]["text"]
    assert (S not in text and "<hidden:" in text) if is_secret else text == line


def ids(output):
    return [line.split()[0] for line in output.splitlines() if "  run  " in line]


def test_rerun_commands_give_the_same_cells_once_the_variables_are_set(run, tmp_path, monkeypatch, caplog):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "sweepgrad")
    scripts = [f"train.py --password {shlex.quote(password)}" for password in (S, "a, {b c}")]
    by_script = sweepgrad.run(script=scripts, dry_run=True)
    assert [cell.label[-12:] for cell in by_script.cells] == ["en:PASSWORD>", "PASSWORD_2>'"]
    (tmp_path / "t.py").write_text("def task(**arguments): ...")
    arguments = {"db": {"password": 123456, "port": 5}, "url": f"s3://me:{S}x@host/a"}
    by_task = sweepgrad.run(task="t.py", task_args=arguments, dry_run=True)
    assert by_task.cells[0].config.task_args["db"] == {"password": "<hidden:DB_PASSWORD>", "port": 5}
    assert S not in f"{caplog.text}{by_script.to_json()}{by_task.to_json()}{by_task.to_pandas().to_csv()}"
    assert "'PASSWORD' not found" in run("--dry-run", *shlex.split(by_script.cells[0].command)[3:])[2]
    for results, variables in (
        (by_script, {"PASSWORD": S, "PASSWORD_2": "a, {b c}"}),
        (by_task, {"DB_PASSWORD": "123456", "PASSWORD": f"{S}x"}),
    ):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for command, cells in ((results.command, results.cells), (results.cells[-1].command, results.cells[-1:])):
            _, out, error = run("--dry-run", *shlex.split(command)[3:])
            assert ids(out) == [cell.id for cell in cells], error


def test_a_password_with_a_quote_reaches_the_script_of_a_rerun(monkeypatch):
    monkeypatch.setenv("PASSWORD", "it's mine")
    script = shlex.join(["train.py", "--password", "it's mine"])
    command = Secrets({}, script).command(shlex.join(["python", "-m", "sweepgrad", f"script={as_override(script)}"]))
    (override,) = parse(shlex.split(command)[3:])
    assert "mine" not in command
    assert shlex.split(resolved({"script": override.value()})["script"]) == shlex.split(script)


def test_the_shell_fills_in_an_audits_command():
    words = ["python", "-m", "sweepgrad", "audit", f"HF_TOKEN={S}", "torchrun", "a b.py", "--password", AWKWARD]
    command = Secrets({}, None, [shlex.join(words)]).command(shlex.join(words))
    assert S not in command and "p@ss" not in command
    shell = ["sh", "-c", f"printf '%s\\n' {command}"]
    printed = subprocess.check_output(shell, env=os.environ | {"HF_TOKEN": S, "PASSWORD": AWKWARD}, text=True)
    assert printed.splitlines() == words


def test_values_from_the_environment(tmp_path, monkeypatch):
    for name, value in {"THING": S, "OTHER": f"x{S[::-1]}", "WIDTH": "16", "FOLDER": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "t.py").write_text("def task(**arguments): ...")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("task_args:\n  a: id-${oc.env:THING}\nsteps: ${oc.env:WIDTH}")
    arguments = {"b": "${oc.env:OTHER}", "c": "${oc.env:FOLDER}/16", "d": "${oc.env:WIDTH}"}
    results = sweepgrad.run(
        experiment="mine", config_dir=tmp_path, task=tmp_path / "t.py", task_args=arguments, dry_run=True
    )
    (cell,) = results.cells
    assert cell.config.task_args == {"a": "id-<hidden:THING>", "b": "<hidden:OTHER>", "c": f"{tmp_path}/16", "d": "16"}
    assert "id-${oc.env:THING}" in cell.command and "steps=16" in cell.command
    assert '++task_args.b="${oc.env:OTHER}"' in shlex.split(results.command)


@pytest.mark.parametrize(
    "arguments",
    [
        [f"script=missing.py --token {S} {{nothing}}"],
        ["script=missing.py --x ${oc.env:THING} {nothing}"],
        [f"hf_token={S}"],
        [f"+task_args.token={S},other"],
        ["-m", f"+task_args.token={S},x{S}", "task=digits", "--dry-run"],
        ["--cfg", "job", "--resolve", "+task_args.x=${oc.env:THING}"],
        ["--dry-run", "hydra/launcher=slurm", f'hydra.launcher.setup=["export HF_TOKEN={S}"]'],
    ],
)
def test_refusals_and_previews_hide_them_too(run, arguments, monkeypatch):
    if "THING" in str(arguments):
        monkeypatch.setenv("THING", S)
    _, out, error = run(*arguments)
    assert S not in out + error and (out or error.startswith("sweepgrad: "))


def test_a_folder_from_an_earlier_release_is_redacted_by_report(run, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1-script", tmp_path / "old")
    plan = json.loads((folder / "sweep.json").read_text())
    for entry in plan["entries"].values():
        typed = entry["settings"]["script"] + f" --token {S} --x ${{oc.env:THING}}"
        entry["settings"]["script"] = typed.replace("${oc.env:THING}", S[::-1])
        entry["command"] += " " + shlex.quote(f"script={as_override(entry['settings']['script'])}")
    plan["command"] = shlex.join(["python", "-m", "sweepgrad", f'script="{typed}"'])
    (folder / "sweep.json").write_text(json.dumps(plan))
    assert run("report", str(folder))[0] == 0
    for name in ("results.json", "report.html", "summary.md"):
        text = (folder / name).read_text()
        assert S not in text and S[::-1] not in text and "--token ${oc.env:TOKEN} --x ${oc.env:THING}" in text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("settings.yaml", "\ufeffmodel: !custom gpt\r\nservice: {api_key: 'k3Zq8Vw1Lp5X'}\r\n"),
        ("settings.json", '{"dbs": ["pg://me:k3Zq8Vw1Lp5X@db/runs"], "password": 7}'),
        ("settings.toml", '[db]\npassword = "k3Zq8Vw1Lp5X"\neos_token = "</s>"'),
        ("settings.ini", "[db]\npassword: k3Zq8Vw1Lp5X\nsort_key = length"),
        ("secrets.properties", "API_TOKEN=k3Zq8Vw1Lp5X # rotated"),
        ("accessKeys.csv", "User,Secret access key\nme,k3Zq8Vw1Lp5X"),
        (".netrc", "machine example.com login me password k3Zq8Vw1Lp5X"),
        ("api_key.txt", "k3Zq8Vw1Lp5X\n"),
        ("train.py", 'token = tokenizer.eos_token\nclient = Client(api_key="k3Zq8Vw1Lp5X")'),
    ],
)
def test_a_files_secret_is_found_and_nothing_else(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert {value for _, value in secret_files.in_file(tmp_path / name)} == {"k3Zq8Vw1Lp5X"}


@pytest.mark.parametrize(
    ("argument", "shown"),
    [
        (
            "--to https://discord.com/api/webhooks/12/k3Zq8Vw1Lp5Xn7Rb",
            "https://discord.com/api/webhooks/12/<hidden:WEBHOOK>",
        ),
        ("--ping=https://hc.example.com/0b1e3f4c-9a2d-4c5e-8f70-123456789abc", "https://hc.example.com/<hidden:PING>"),
        ("--webhook https://eo1abcd.example.net", "<hidden:WEBHOOK>"),
        ("--notify-url https://ntfy.example.com/my-own-topic", "<hidden:NOTIFY_URL>"),
        ("--weights https://example.com/resolve/" + "0a" * 20 + "/resnet50-0676ba61.pth", "0a/resnet50-0676ba61.pth"),
    ],
)
def test_the_part_of_an_address_that_lets_anyone_in_is_hidden(argument, shown):
    script = f"train.py {argument}"
    assert Secrets({}, {"script": script}).hide(script).endswith(shown)


def test_a_data_set_that_was_read_first_does_not_keep_a_config_files_secret_from_being_found(tmp_path):
    (tmp_path / "settings.yaml").write_text("api_key: k3Zq8Vw1Lp5X")
    journal = (round := Round(tmp_path)).journal(0)
    for path in [*(f"images/{number // 20}/{number}.jpg" for number in range(600)), "settings.yaml"]:
        journal.note("read", path=str(tmp_path / path))
    assert RoundSecrets(round, Secrets({})).now().hide("refused: k3Zq8Vw1Lp5X") == "refused: <hidden:API_KEY>"
