"""Makes examples/django/lessons: four of the templates, and five demonstrations of each.

The demonstrations are written in the format of Chrome's Recorder, in place of recordings of your
own. They take each parameter's first values, and never a fifth, which evaluation may draw.
"""

import json
import re
import sys
from pathlib import Path

HERE = Path(__file__).parent
ENTER = {"type": "keyDown", "key": "Enter"}
# A click on a selector, a text for a field, or a key.
STEPS = {
    "create-group": [".model-group .addlink", ("#id_name", "{{name}}"), "[name=_save]"],
    "rename-group": ["aria/{{group}}", ("#id_name", "{{name}}"), "[name=_save]"],
    "change-email": ["aria/{{user}}", ("#id_email", "desk{{n}}@office.example"), ENTER],
    "delete-user": ["aria/{{user}}", ".deletelink", "#content [type=submit]"],
}


def recorded(step):
    if isinstance(step, str):
        return {"type": "click", "selectors": [[step]]}
    if isinstance(step, tuple):
        return {"type": "change", "selectors": [[step[0]]], "value": step[1]}
    return step


def nth(values, number):
    if isinstance(values, dict):
        values = range(values["min"], values["max"] + 1, 20)
    usable = [value for place, value in enumerate(values, 1) if place % 5]
    return usable[number % len(usable)]


def filled(pattern, values):
    return re.sub(r"\{\{(\w+)\}\}", lambda name: str(values[name[1]]), json.dumps(pattern))


def main(folder):
    folder.mkdir()
    rows = map(json.loads, (HERE / "tasks.jsonl").read_text().splitlines())
    templates, tasks = [row for row in rows if row["task_id"] in STEPS], []
    (folder / "templates.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in templates))
    for row in templates:
        kind, parameters = row["task_id"], row.pop("parameters")
        for number in range(5):
            values = {key: nth(each, number) for key, each in parameters.items()}
            name = f"{kind}-{number + 1}"
            recording = {"title": name, "steps": [recorded(step) for step in STEPS[kind]]}
            (folder / f"{name}.json").write_text(filled(recording, values))
            tasks.append(filled(row | {"task_id": name, "demonstration": f"{name}.json"}, values))
    (folder / "demonstrated.jsonl").write_text("".join(f"{task}\n" for task in tasks))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else HERE / "lessons")
