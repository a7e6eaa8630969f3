"""Time and memory to load a generated WebGym task file, and how both grow with its size.

python -m benchmarks.tasks [--tasks 300000] [--repeats 3] [--tenfold]
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def generate(path: Path, count: int) -> None:
    """Rows with all of WebGym's fields: 1 to 9 facts in groups of up to three, on 100,000 sites."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucm", k=rng.randint(2, 8))) for _ in range(5000)]
    phrases = [" ".join(rng.choices(words, k=10)) for _ in range(5000)]
    with path.open("w") as file:
        for number in range(count):
            facts = [f"{phrase} {number}" for phrase in rng.choices(phrases, k=rng.randint(1, 9))]
            row = {
                "task_id": str(number),
                "task_name": f"{' '.join(rng.choices(phrases, k=3))} {number}",
                "website": f"{rng.choice(('', 'https://'))}site{number % 100_000}.example",
                "benchmark_name": "generated",
                "domain": "Shopping",
                "subdomain": "Kitchen",
                "difficulty": len(facts),
                "evaluator_reference": [
                    {"id": at // 3, "description": rng.choice(phrases), "facts": facts[at : at + 3]}
                    for at in range(0, len(facts), 3)
                ],
                "definite_answer": rng.choice(("", rng.choice(words))),
                "task_id_decomposed_from": None,
            }
            file.write(json.dumps(row) + "\n")


def load(path: str) -> None:
    """Runs in a process of its own, so that the peak memory is that of one load."""
    from surfrl.config.tasks import TasksConfig
    from surfrl.tasks.sampling import TaskSampler
    from surfrl.tasks.sources import load_tasks

    wall, cpu = time.perf_counter(), time.process_time()
    tasks = load_tasks(path)
    figures = {"load s": time.perf_counter() - wall, "load CPU s": time.process_time() - cpu}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures["peak MiB"] = peak / (2**20 if sys.platform == "darwin" else 2**10)
    wall = time.perf_counter()
    sampler = TaskSampler(tasks, TasksConfig(balance="site"), 0)
    for index in range(len(tasks)):
        sampler.draw(index)
    figures["µs a draw"] = (time.perf_counter() - wall) / len(tasks) * 1e6
    print(json.dumps(figures))


def measure(count: int, repeats: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tasks.jsonl"
        generate(path, count)
        command = [sys.executable, "-m", "benchmarks.tasks", "--load", str(path)]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(repeats)]
        print(f"{count:,} tasks, {path.stat().st_size / 2**20:.0f} MiB of JSON Lines")
    medians = {}
    for name in runs[0]:
        values = [run[name] for run in runs]
        medians[name] = statistics.median(values)
        print(f"  {name:12}{medians[name]:9.2f}  ({min(values):.2f} to {max(values):.2f})")
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=300_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tenfold", action="store_true", help="compare with ten times as many")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load(arguments.load)
        return
    count = arguments.tasks if arguments.tenfold else arguments.tasks // 10
    small, large = measure(count, arguments.repeats), measure(10 * count, arguments.repeats)
    ratios = ", ".join(f"{name} ×{large[name] / small[name]:.1f}" for name in small)
    print(f"Ten times the tasks: {ratios}")


if __name__ == "__main__":
    main()
