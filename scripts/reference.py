"""Prints docs/configuration.md from the schema."""

import json

from surfrl.config.schema import Config

INTRODUCTION = """\
# Configuration

Settings come from a recipe or a YAML file, and then from `key=value` on the command line.
A file can build on a recipe:

```yaml
recipe: miniwob
run: {steps: 50}
optimizer.learning_rate: 1e-4
```

- Unknown keys and values out of range are refused before anything starts.
- Relative paths start at the folder that you run the command in.
- Without `run.dir`, a file named `shop.yaml` trains in `runs/shop`.
- A file may have 1 MiB, 32 levels and 100,000 values.
- Secrets come from the environment alone: `HF_TOKEN`, `WANDB_API_KEY`, `GEMINI_API_KEY`,
  `OPENAI_API_KEY`, `CPU_CLUSTER_TOKEN`, `SURFRL_TOKEN` and the usual `AWS_*` variables.

`make docs` writes this page from the schema.
"""


def reference():
    lines, defaults = [INTRODUCTION], Config().model_dump(mode="json")
    for section, field in Config.model_fields.items():
        lines += [f"## {section}\n\n{field.annotation.__doc__}\n"]
        lines += ["| key | default | meaning |", "|---|---|---|"]
        schema = field.annotation.model_json_schema()["properties"]
        for key, setting in field.annotation.model_fields.items():
            meaning = " ".join(setting.description.split()).replace("|", "\\|")
            if choices := schema[key].get("enum"):
                meaning += f" One of {', '.join(f'`{each}`' for each in choices)}."
            lines.append(
                f"| `{section}.{key}` | `{json.dumps(defaults[section][key])}` | {meaning} |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
