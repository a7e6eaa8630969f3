import asyncio
import collections
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import structlog
from PIL import Image

from surfrl.agent.base import make_agent
from surfrl.chat.messages import Completion
from surfrl.config.loading import load_config
from surfrl.config.training import CollectConfig
from surfrl.coordinator.batches import Examples
from surfrl.coordinator.clients.browsers import Browsers
from surfrl.coordinator.collecting.budget import Budget, BudgetSpentError
from surfrl.coordinator.collecting.collection import collect
from surfrl.coordinator.collecting.warm_start import WarmStart, in_own_words
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.rollout.episodes import Runner
from surfrl.coordinator.stages import Meters
from surfrl.errors import InputError, NotFoundError
from surfrl.runs.datasets import dataset_path, read_successes, write_dataset
from surfrl.runs.inputs import load_inputs
from surfrl.runs.journal import Journal, Slot
from surfrl.store.digests import digest_of
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.episode_pb2 import OUTCOME_SCORED, Episode
from tests.doubles.simulated import Cluster, in_virtual_time


@pytest.fixture(autouse=True)
def quiet():
    with structlog.testing.capture_logs():
        yield


class Forms(Cluster):
    """A form whose boxes, and the word to type, change with the seed."""

    async def open_lease(self, request):
        rng = random.Random(request.seed)
        boxes = [f"box{number}" for number in rng.sample(range(100), 5)]
        wanted, word = rng.sample(boxes, rng.randint(1, 3)), f"word{request.seed}"
        form = {"boxes": boxes, "goal": (set(wanted), word), "ticked": set(), "typed": ""}
        self.leases[lease := str(next(self._names))] = form
        instruction = f'Tick {", ".join(wanted)} and enter "{word}".'
        return pb.OpenLeaseResponse(
            lease=lease, observation=self.show(form), instruction=instruction
        )

    def show(self, form):
        named = [*(("checkbox", box) for box in form["boxes"]), ("textbox", ""), ("button", "Send")]
        values = {"": form["typed"], **dict.fromkeys(form["ticked"], "checked")}
        return pb.Observation(
            elements=[
                {"mark": n, "role": role, "name": name, "value": values.get(name)}
                for n, (role, name) in enumerate(named, 1)
            ]
        )

    async def perform_action(self, request):
        form, action = self.leases[request.lease], request.action
        if action.mark == 7:
            done = (form["ticked"], form["typed"]) == form["goal"]
            return pb.PerformActionResponse(observation={"reward": 1 if done else -1})
        if action.kind == pb.ACTION_KIND_TYPE:
            form["typed"] = action.text
        elif action.mark <= 5:
            form["ticked"] ^= {form["boxes"][action.mark - 1]}
        return pb.PerformActionResponse(observation=self.show(form))


class Inbox(Cluster):
    """Each row has a bin, and so has the mail once it is open. The first row is often the one."""

    async def open_lease(self, request):
        rng = random.Random(request.seed)
        senders = [f"Sender{number}" for number in rng.sample(range(100), 2)]
        self.leases[lease := str(next(self._names))] = inbox = {"wanted": rng.choice(senders)}
        inbox["shown"] = [(name, each) for each in senders for name in (f"{each} wrote", "bin")]
        instruction = f"Put the mail of {inbox['wanted']} in the bin."
        return pb.OpenLeaseResponse(
            lease=lease, observation=self.show(inbox), instruction=instruction
        )

    def show(self, inbox):
        named = enumerate(inbox["shown"], 1)
        elements = [{"mark": n, "role": "button", "name": name} for n, (name, _) in named]
        return pb.Observation(elements=elements)

    async def perform_action(self, request):
        inbox = self.leases[request.lease]
        name, sender = inbox["shown"][request.action.mark - 1]
        if name == "bin":
            return pb.PerformActionResponse(observation={"reward": sender == inbox["wanted"]})
        inbox["shown"] = [("bin", sender)]
        return pb.PerformActionResponse(observation=self.show(inbox))


class Hopeless(Forms):
    async def perform_action(self, request):
        return pb.PerformActionResponse(observation={"reward": -1})


async def explore(folder, pages, site=Forms, tasks="[pixels/colour]", chosen="{}"):
    settings = [f"tasks.train={tasks}", "tasks.max_steps=10", f"collect.episodes={pages}"]
    settings.append(f"collect.tasks={chosen}")
    config = load_config(None, [*settings, "agent={mode: names, actions: [click, type]}"])
    inputs, meters = load_inputs(config, evaluate=False), Meters()
    journal, browsers = Journal(folder, write=True), Browsers([site()], "run", 9, meters)
    await browsers.start()
    runner = Runner(
        "run",
        config.rollout,
        9,
        inputs.agent,
        None,
        inputs.scorer,
        browsers,
        None,
        journal,
        meters,
        print,
    )
    entries = await collect(config, "explore", inputs.splits.train, runner, Progress())
    await browsers.close()
    return journal, entries


def test_exploration_finds_shortens_and_carries_a_solution_also_across_a_resume(tmp_path):
    journal, entries = in_virtual_time(explore(tmp_path, 12))
    assert sum(entry.reward for entry in entries) >= 11
    for episode in (journal.episode(entry.id) for entry in entries if entry.reward):
        assert len(episode.steps) == episode.instruction.count("box") + 2
        assert episode.seed < 2**30  # no held-out page
    journal, entries = in_virtual_time(explore(tmp_path, 20))
    tries = collections.Counter(entry.group for entry in journal.entries("search", 0))
    assert [(entry.reward, tries[entry.group]) for entry in entries[12:]] == [(1, 1)] * 8


def test_the_chosen_tasks_are_collected_on_by_their_shares(tmp_path):
    tasks = "[pixels/colour,pixels/word,miniwob/click-test]"
    shares = "{miniwob/click-test: 2, pixels/word: 1, gone: 0}"
    journal, entries = in_virtual_time(explore(tmp_path, 6, Forms, tasks, shares))
    played = collections.Counter(journal.episode(entry.id).task_id for entry in entries)
    assert played == {"miniwob/click-test": 4, "pixels/word": 2}
    with pytest.raises(InputError, match="'click-test' is not the id of a training task"):
        in_virtual_time(explore(tmp_path, 4, Forms, tasks, "{click-test: 1}"))


def test_the_aims_are_the_distinct_cloned_screenshots_of_each_task_or_template(tmp_path):
    shown = [("a#1", "p"), ("a#2", "q"), ("still", "r"), ("still", "r")]
    shown += [*(("many", str(n)) for n in range(300)), ("a#3", "not cloned")]
    journal, ids = Journal(tmp_path, write=True), []
    for number, (task, image) in enumerate(shown):
        parts = [{"image": image}, {"text": "Go"}]
        episode = Episode(task_id=task, steps=[{"prompt": [{"parts": parts}]}])
        ids.append(journal.add_episode(Slot("explore", 0, number, 0), episode, "", "", 0, True).id)
    journal.set_facts(cloned=str(ids[:-1]))
    examples = Examples(journal, None, None, 1)
    few, many = sorted((set(each.images) for each in examples.aims()), key=len)
    assert (few, len(many)) == ({"p", "q"}, 512 // 3) and examples.aims() == examples.aims()


def test_exploration_carries_what_it_learns_from_one_value_of_a_template_to_another(tmp_path):
    values = {"n": {"min": 1, "max": 999}}
    task = {"task_name": "Form {{n}}", "website": "pixels/colour", "parameters": values}
    (file := tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    journal, entries = in_virtual_time(explore(tmp_path, 12, tasks=file))
    assert len({entry.task_id for entry in entries}) > 6
    assert [entry.group for entry in journal.entries("search", 0)][-4:] == [8, 9, 10, 11]


def test_exploration_keeps_the_step_that_finds_the_item_although_luck_needs_none(tmp_path):
    journal, entries = in_virtual_time(explore(tmp_path, 8, Inbox))
    for episode in (journal.episode(entry.id) for entry in entries):
        sender = episode.instruction.split()[4]
        assert [step.reply for step in episode.steps] == [f"{sender} wrote", "bin"]


def test_exploration_spends_little_on_a_task_that_it_never_solves(tmp_path):
    journal, _ = in_virtual_time(explore(tmp_path, 20, Hopeless))
    walks = [entry for entry in journal.entries("search", 0) if entry.length]
    assert {entry.group for entry in walks} == {0, 1, 3, 11}
    first = [journal.episode(entry.id).steps[0].reply for entry in walks if not entry.group]
    assert len(set(first[:8])) == 8  # a dead end is not tried again


def test_a_teacher_never_costs_more_than_its_cap_however_many_ask_at_once(tmp_path):
    journal, calls = Journal(tmp_path, write=True), []

    async def request():
        calls.append(1)
        await asyncio.sleep(1)
        return Completion("reply", "stop", 1000, 100)

    async def crowd(cap):
        budget = Budget(CollectConfig(max_cost=cap, input_price=100, output_price=1000), journal)
        asking = (budget.pay_for(request) for _ in range(50))
        return await asyncio.gather(*asking, return_exceptions=True)

    refused = [each for each in in_virtual_time(crowd(1.1)) if isinstance(each, BudgetSpentError)]
    assert (len(calls), len(refused)) == (5, 45)
    in_virtual_time(crowd(1.5))
    assert len(calls) == 7 and float(journal.fact("cost")) == pytest.approx(1.4)


def agent_in(mode):
    config = load_config(None, [f"agent.mode={mode}"])
    return make_agent(config.agent, config.model)


def png(colour):
    Image.new("RGB", (200, 100), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
async def dataset(tmp_path):
    """Of an agent that points by coordinates: a success, a failure, and one that was pruned."""
    blobs = {digest_of(png(colour)): png(colour) for colour in ("red", "blue")}
    journal, agent = Journal(tmp_path, write=True), agent_in("coordinates")
    button = {
        "mark": 1,
        "role": "button",
        "name": "Go",
        "x": 20,
        "y": 20,
        "width": 40,
        "height": 20,
    }
    click = pb.Action(kind=pb.ACTION_KIND_CLICK, point={"x": 30, "y": 30})
    for number, (reward, shots) in enumerate([(1, blobs), (0.5, blobs), (1, ["pruned"])]):
        episode = Episode(
            task_id=f"t{number}", instruction="Go on", outcome=OUTCOME_SCORED, reward=reward
        )
        for shot in shots:
            page = pb.Observation(screenshot=shot, width=200, height=100, elements=[button])
            episode.steps.add(observation=page, action=click, reply=agent.write(click, page))
        journal.add_episode(Slot("train", 0, number, 0), episode, "", "", 0, True)

    async def fetch(digest):
        if digest not in blobs:
            raise NotFoundError(digest)
        return blobs[digest]

    assert await write_dataset(journal, ["train"], agent, fetch, tmp_path / "a.parquet") == (2, 1)
    return tmp_path / "a.parquet"


def test_each_row_is_a_chat_with_one_image_for_each_image_part(dataset):
    rows = pq.read_table(dataset).to_pylist()
    assert [(row["task_id"], row["step"], row["reward"]) for row in rows] == [
        ("t0", 1, 1), ("t0", 2, 1), ("t1", 1, 0.5), ("t1", 2, 0.5)
    ]  # fmt: skip
    for row in rows:
        parts = [part["type"] for turn in row["messages"] for part in turn["content"]]
        assert parts.count("image") == len(row["images"]) == row["step"]
        assert row["messages"][-1]["role"] == "assistant"


def test_successes_come_back_in_any_row_order_and_in_the_students_words(dataset):
    pq.write_table(pq.read_table(dataset).take([3, 1, 2, 0]), dataset)
    [lesson] = read_successes(dataset)
    named = in_own_words(lesson, agent_in("names"), collections.Counter())
    assert [step.reply for step in named.steps] == ["Go", "Go"]
    assert "Done so far: Go" in named.steps[1].prompt[0].parts[1].text
    assert lesson.images[named.steps[1].prompt[0].parts[0].image] == png("blue")
    marked = in_own_words(lesson, agent_in("marks"), collections.Counter())
    assert marked.steps[0].action.mark == 1
    assert lesson.images[marked.steps[0].prompt[-1].parts[0].image] != png("red")


def test_a_data_set_with_only_the_usual_columns_is_cloned_as_it_is(dataset):
    table = pq.read_table(dataset).select(["messages", "images", "reward", "task_id"])
    pq.write_table(table.slice(0, 1), dataset)
    [lesson], notes = read_successes(dataset), collections.Counter()
    [step] = in_own_words(lesson, agent_in("names"), notes).steps
    assert "computer_use" in step.reply and "cloned as they are" in next(iter(notes))
    assert lesson.images[step.prompt[-1].parts[0].image] == png("red")


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ({"reward": [1]}, "no column messages"),
        ({"reward": ["1"], "messages": [[]]}, "row 1: its reward is no number"),
        ({"reward": [1], "messages": [[{"role": "user", "content": "Hi"}]]}, "row 1: .* no reply"),
        ({"reward": [1], "messages": [[]], "images": [[{"bytes": b"x"}]]}, "row 1: Unidentified"),
        (None, "cannot read .* as Parquet"),
    ],
)
def test_a_faulty_data_set_is_refused_with_its_row(tmp_path, columns, complaint):
    path = tmp_path / "bad.parquet"
    pq.write_table(pa.table(columns), path) if columns else path.write_text("a,b")
    with pytest.raises(InputError, match=complaint):
        list(read_successes(dataset_path(str(path))))


async def test_each_epoch_clones_every_episode_once_wherever_it_is_resumed(tmp_path):
    journal = Journal(tmp_path, write=True)
    journal.set_facts(cloned=str(list(range(10))))
    settings = load_config(None, ["warm_start={epochs: 2, batch_size: 4}"]).warm_start
    for step in (1, 2, 2, 3, 4, 5, 6):
        await (source := WarmStart(journal, settings, 0)).gather(step)
    epochs = [
        [id for step in steps for id, *_ in journal.batch(step)] for steps in ((1, 2, 3), (4, 5, 6))
    ]
    assert source.last_step == 6 and epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
