"""The examples on Django's admin and DokuWiki, with policies that are scripted from the prompt."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from surfrl.tasks.templates import template_of
from tests import runs
from tests.doubles.judge import completion, endpoint
from tests.private_sites import ROOT
from tests.processes import surfrl

WIKI = "http://wiki.localhost/doku.php"


def edit_page(name, text):
    address = f"{WIKI}?id={name}&do=edit"
    return [("navigate", None, address), ("type", 'textbox ""', text), ("click", '"Save"')]


def delete(kind):
    return lambda name: [
        ("click", rf"checkbox .* - {name}\b"),
        ("type", "combobox", f"Delete selected {kind}"),
        ("click", 'button "(Go|Run)'),
        ("click", "Yes, I"),
    ]


def edit_user(name, action):
    return [("click", f'link "{name}"'), action, ("key", None, "Enter")]


# For each template, the steps for the values in its instruction. A step is an action, a pattern
# for its element's line, and its text, which may be a function of the prompt. The wrong policy
# takes the same steps with one of the words after them in place of the first value.
SCRIPTS = {
    "django": {
        r"Add a group named (\w+)": (
            lambda name: [("click", 'link "Add'), ("enter", 'textbox "Name', name)],
            "Wrong",
        ),
        r"Rename the group (\w+) to (\w+)": (
            lambda old, new: [("click", f'link "{old}"'), ("enter", 'textbox "Name', new)],
            "Sales Support",
        ),
        r"Delete the group (\w+)": (delete("groups"), "Sales Support"),
        r"email address of (\w+) to (\S+example)": (
            lambda user, mail: [("click", f'link "{user}"'), ("enter", '"Email', mail)],
            "alder birch",
        ),
        r"last name of (\w+) to (\w+)": (
            lambda user, name: [("click", f'link "{user}"'), ("enter", '"Last name', name)],
            "alder birch",
        ),
        r"Make the user (\w+) inactive": (
            lambda user: edit_user(user, ("click", 'checkbox "Active')),
            "alder birch",
        ),
        r"Delete the user (\w+)": (delete("users"), "alder birch"),
        r"Search the users for (\w+)": (
            lambda user: [("click", 'link "Users"'), ("enter", 'textbox "Search', user)],
            "alder birch",
        ),
        r"What is the email address of (\w+)": (
            lambda user: [
                ("click", 'link "Users"'),
                ("answer", None, lambda seen: re.search(rf"{user}@\w+\.example", seen)[0]),
            ],
            "alder birch",
        ),
    },
    "dokuwiki": {
        r"Create the page (\S+) with the text: (.*\.)": (edit_page, "wrong"),
        r"Replace the text of the page (\w+) with: (.*\.)": (edit_page, "kitchen library"),
        r"The (\w+) now has room for (\d+)": (
            lambda room, number: edit_page(
                room, lambda seen: re.sub(r"\d+", number, re.search(r"Room for.*?here\.", seen)[0])
            ),
            "kitchen library",
        ),
        r"Delete the page (\w+)": (lambda name: edit_page(name, ""), "kitchen library"),
        r"Open the page (\w+)": (lambda name: [("click", f'link "{name}"')], "kitchen library"),
        r"Search the wiki for (\w+)": (lambda word: [("enter", "textbox", word)], "kettle atlas"),
        r"Which page mentions the (\w+)": (
            lambda word: [
                ("enter", "textbox", word),
                ("answer", None, lambda seen: re.search(r"(\w+)\W+1 Hits", seen)[1]),
            ],
            "kettle atlas",
        ),
        r"For how many people has the (\w+)": (
            lambda room: [
                ("click", f'link "{room}"'),
                ("answer", None, lambda seen: re.search(r"Room for (\d+)", seen)[1]),
            ],
            "kitchen library",
        ),
    },
}


def act(scripts, request):
    seen = request.body["messages"][-1]["content"]
    manner, instruction = re.search(r"Task: \((\w+)\) (.*)", seen).groups()
    [(match, script, others)] = [
        (match, *rest)
        for pattern, rest in scripts.items()
        if (match := re.search(pattern, instruction))
    ]
    other = next(word for word in others.split() if word != match[1])
    values = [other, *match.groups()[1:]] if manner == "wrong" else match.groups()
    steps = [] if manner == "idle" else script(*values)
    number = int(re.search(r"Step (\d+)", seen)[1]) - 1
    action, element, *texts = steps[number] if number < len(steps) else ("answer", None, "Done")
    arguments = {"action": "type" if action == "enter" else action}
    if element:
        arguments["element_id"] = re.search(rf"(?m)^\[(\d+)\] .*(?:{element})", seen)[1]
    for text in texts:
        name = {"navigate": "url", "key": "keys"}.get(action, "text")
        text = text(seen) if callable(text) else text
        arguments[name] = [text] if action == "key" else text
    if arguments["action"] == "type":
        arguments["press_enter"] = action == "enter"
    call = {"name": "web_interaction", "arguments": arguments}
    return completion(f"<tool_call>{json.dumps(call)}</tool_call>")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Gives the arguments that choose an example, with its state in a folder of the test's."""
    subprocess.run([ROOT / "scripts/applications.sh", "dokuwiki"], check=True)
    folder = tmp_path_factory.mktemp("states")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def prepare(name):
        if not (folder / name).exists():
            subprocess.run(
                [ROOT / f"examples/{name}/prepare.sh", folder / name], check=True, env=env
            )
        site = {"django": "admin", "dokuwiki": "wiki"}[name]
        return f"examples/{name}/{name}.yaml", f"sites.{site}.state={folder / name}", env

    return prepare


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("django", ["change-email"]),
        ("dokuwiki", ["delete-page"]),
        pytest.param("django", None, marks=pytest.mark.slow),
        pytest.param("dokuwiki", None, marks=pytest.mark.slow),
    ],
)
def test_the_right_policy_always_succeeds_and_an_idle_or_wrong_one_never(
    prepared, tmp_path, name, kinds
):
    recipe, state, env = prepared(name)
    rows = map(json.loads, (ROOT / f"examples/{name}/tasks.jsonl").read_text().splitlines())
    tasks = [
        row
        | {"task_id": f"{manner} {row['task_id']}", "task_name": f"({manner}) {row['task_name']}"}
        for row in rows
        if kinds is None or row["task_id"] in kinds
        for manner in ("right", "wrong", "idle")[: 2 if kinds else 3]
    ]
    assert kinds or len(tasks) >= 3 * 8
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    lost = []

    def reply(request):
        try:
            return act(SCRIPTS[name], request)
        except Exception as error:  # an endpoint that fails would be asked again and again
            lost.append(f"{error!r} at:\n{request.body['messages'][-1]['content']}")
            return completion("The script is lost.")

    with endpoint() as policy:
        policy.reply = reply
        result = surfrl(
            *("eval", "scripted", "--config", recipe, state, f"eval.endpoint={policy.url}"),
            *(f"run.dir={tmp_path}/run", f"tasks.eval={tmp_path}/tasks.jsonl"),
            "agent={screenshots: false, grammar: false, history: 0, actions: all}",
            *(f"eval.episodes={len(tasks)}", "browsers.pages=1", "browsers.height=1000"),
            "rollout.retries=0",
            cwd=ROOT,
            env=env,
        )
    assert result.returncode == 0, result.stderr
    assert not lost, "\n".join(lost)
    rates = runs.summary(tmp_path / "run")["eval"]["after"]["by_template"]
    assert {key: rate["success_rate"] for key, rate in rates.items()} == {
        task["task_id"]: task["task_id"].startswith("right") for task in tasks
    }
    prompts = json.dumps([request.body for request in policy.requests])
    assert "127.0.0.1" not in prompts and "example-password" not in prompts


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_example_trains(prepared, tmp_path, name):
    recipe, state, env = prepared(name)
    brief = ["run.steps=1", "eval.episodes=2", "tasks.max_steps=2", f"run.dir={tmp_path}"]
    result = surfrl("train", recipe, state, *brief, cwd=ROOT, env=env)
    assert result.returncode == 0, result.stderr
    assert len(runs.metrics(tmp_path)) == 1
    assert runs.summary(tmp_path)["eval"]["after"]["episodes"] == 2


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_example_needs_at_most_sixty_lines(name):
    files = [ROOT / "examples" / name / file for file in (f"{name}.yaml", "hooks.py", "prepare.sh")]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 60


@pytest.mark.slow
def test_the_django_examples_demonstrations_all_succeed(prepared, tmp_path):
    _, state, env = prepared("django")
    lessons, out = tmp_path / "lessons", tmp_path / "run"
    subprocess.run([sys.executable, ROOT / "examples/django/demonstrate.py", lessons], check=True)
    command = ["collect", "demonstrations", "--config", "examples/django/learn.yaml", state]
    settings = [f"tasks.train={lessons}/demonstrated.jsonl", f"run.dir={out}"]
    done = surfrl(*command, *settings, cwd=ROOT, env=env)
    assert done.returncode == 0, done.stderr
    result = runs.summary(out)["eval"]["after"]
    assert (result["success_rate"], result["episodes"]) == (1, 20)


def test_the_django_example_demonstrates_no_held_out_value(tmp_path):
    lessons = tmp_path / "lessons"
    subprocess.run([sys.executable, ROOT / "examples/django/demonstrate.py", lessons], check=True)
    shown = {
        json.loads(row)["task_name"]
        for row in (lessons / "demonstrated.jsonl").read_text().splitlines()
    }
    rows = map(json.loads, (lessons / "templates.jsonl").read_text().splitlines())
    templates = [template_of(row, lessons) for row in rows]
    held_out = {
        each.instance(n, held_out=True).task_name for each in templates for n in range(2000)
    }
    assert len(shown) == 20 and len(templates) == 4 and not shown & held_out
