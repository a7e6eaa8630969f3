from hypothesis import given
from hypothesis import strategies as st

from surfrl.agent.base import make_agent
from surfrl.config.agent import AgentConfig
from surfrl.config.model import ModelConfig
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.episode_pb2 import EpisodeStep


def page(shot, *elements, **more):
    """An element is "role name value"."""
    fields = [dict(zip(("role", "name", "value"), each.split(), strict=False)) for each in elements]
    listed = [pb.Element(mark=mark, **each) for mark, each in enumerate(fields, 1)]
    return pb.Observation(screenshot=shot, elements=listed, **more)


def prompt(steps, last, **settings):
    config = AgentConfig(mode="changes", actions=("click",), **settings)
    [turn] = make_agent(config, ModelConfig()).messages("Go", steps, last)
    return "".join(part.text or f"[{part.image}]" for part in turn.parts)


def clicked(seen, mark):
    action = pb.Action(kind=pb.ACTION_KIND_CLICK, mark=mark)
    return EpisodeStep(observation=seen, action=action, reply=f" {seen.elements[mark - 1].name}")


def test_a_later_step_shows_only_what_changed():
    pages = [
        page("1", "checkbox a", "checkbox b", "button More", "button Send"),
        page("2", "checkbox a checked", "checkbox b checked", "button More", "button Send"),
        page("3", "checkbox a checked", "checkbox b checked", "link Help", "button Send"),
        page("4", "button Send", notice="A dialog opened."),
    ]
    steps = [clicked(pages[0], 1), clicked(pages[1], 3), clicked(pages[2], 3)]
    assert prompt(steps, pages[3]).splitlines() == [
        "Name the element to click next.",
        "Task: Go[1]checkbox: a, b",
        "button: More, Send",
        "Did: a",
        "checkbox: b (checked)",
        "Did: More[3]Gone: More",
        "link: Help",
        "Did: Help[4]Now:",
        "button: Send",
        "Note: A dialog opened.",
    ]


def test_without_screenshots_the_text_is_shown_whenever_it_changes():
    pages = [page("", "button Go", text=text) for text in ("one", "one", "two")]
    shown = prompt([clicked(each, 1) for each in pages[:2]], pages[2], screenshots=False)
    assert shown.endswith("Text: one\nbutton: Go\nDid: Go\nDid: Go\nText: two")


@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1), min_size=2), st.integers(0, 4))
def test_a_prompt_extends_the_last_until_it_begins_anew_and_names_every_element(names, history):
    pages = [page(str(n), *(f"link <{name}>" for name in own)) for n, own in enumerate(names)]
    steps = [clicked(each, 1) for each in pages]
    prompts = [prompt(steps[:n], each, history=history) for n, each in enumerate(pages)]
    for n, shown in enumerate(prompts):
        assert shown.count("Did:") <= 2 * history
        listed = [line.partition("link: ")[2] for line in shown.splitlines()]
        assert set(names[n]) <= set(", ".join(listed).replace("[", ", ").split(", "))
        if n % (history + 1):
            assert shown.startswith(prompts[n - 1])
