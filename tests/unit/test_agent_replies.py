"""Every action, in every mode and format; the shapes of a call; and agents of the user's own."""

import json
import random
import re
from pathlib import Path

import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from surfrl.agent.actions import by_points, number_up_to
from surfrl.agent.base import InexpressibleError, MalformedActionError, make_agent
from surfrl.config.agent import AgentConfig
from surfrl.config.model import ModelConfig
from surfrl.errors import InputError
from surfrl.v1.browsers_pb2 import Element, Observation, OpenTab, Point
from tests import runs
from tests.processes import surfrl
from tests.unit.test_tool_agent import TOKENIZER, action

EXAMPLE = f"{Path(__file__).parents[2]}/examples/extending/agent.py:NumberAgent"
PAGE = Observation(
    width=1000,
    height=500,
    url="https://shop.example/",
    text='Mugs\n[9] button "Pay"',
    elements=[
        Element(mark=1, role="button", name="Send", x=0, y=0, width=100, height=40),
        Element(mark=2, role="textbox", name="Note", x=200, y=100, width=100, height=40),
    ],
    tabs=[OpenTab(title="Shop", current=True), OpenTab(title="Help")],
    files=["my cv (2).pdf"],
)
STYLES = [
    {"mode": "names"},
    {"mode": "marks"},
    {"mode": "marks", "format": "xml", "layout": "memory"},
    {"mode": "marks", "format": "fenced"},
    {"mode": "coordinates"},
    {"mode": "coordinates", "format": "xml"},
    {"mode": "coordinates", "format": "ui-tars"},
]
HERE, THERE = Point(x=600, y=300), Point(x=900, y=50)
ACTIONS = [
    *(action(kind, mark=1) for kind in ("CLICK", "HOVER", "DOUBLE_CLICK", "TRIPLE_CLICK")),
    action("RIGHT_CLICK", mark=2),
    action("CLICK", mark=1, text="Control"),
    action("CLICK", point=HERE),
    action("HOVER", point=HERE),
    action("TYPE", mark=2, text='it\'s: "so" \\', press_enter=True),
    action("TYPE", mark=2, text="12"),
    action("TYPE", text="ls"),
    action("SCROLL", text="right"),
    action("SCROLL", mark=2, text="down"),
    action("WAIT", seconds=1),
    action("GO_BACK"),
    action("NAVIGATE", text="https://a.example/?q=1"),
    action("ANSWER", text="42"),
    action("PRESS", text="Control+a"),
    action("PRESS", text="ArrowLeft"),
    action("DRAG", mark=1, to_mark=2),
    action("DRAG", mark=1, to_point=THERE),
    action("DRAG", point=HERE, to_point=THERE),
    action("SELECT_TEXT", text="Mugs"),
    action("SELECT_TEXT", mark=2, text="word"),
    action("UPLOAD", mark=1, files=["my cv (2).pdf"]),
    action("NEW_TAB", text="https://a.example/"),
    action("SWITCH_TAB", text="2"),
    action("CLOSE_TAB"),
]


def agent_of(image_side=1280, **settings):
    config = AgentConfig(**{"actions": "all", **settings})
    return make_agent(config, ModelConfig(image_side=image_side))


def named(style):
    return "-".join(style.values())


@pytest.mark.parametrize("grammar", [False, True])
@pytest.mark.parametrize("style", STYLES, ids=named)
def test_every_action_can_be_written_and_reads_back_the_same(style, grammar):
    agent = agent_of(**style, grammar=grammar)
    for wanted in ACTIONS:
        reply = agent.write(wanted, PAGE)
        assert by_points(agent.parse(reply, PAGE), PAGE) == by_points(wanted, PAGE), reply
        assert not grammar or re.fullmatch(agent.grammar(PAGE), reply)


@pytest.mark.parametrize("style", STYLES[:-1], ids=named)
def test_a_drag_can_follow_a_path(style):
    agent = agent_of(**style, grammar=True)
    drawn = action("DRAG", point=HERE, path=[THERE, Point(x=5, y=5)], to_point=HERE)
    assert agent.parse(agent.write(drawn, PAGE), PAGE) == drawn


@pytest.mark.parametrize("mode", ["names", "marks"])
def test_a_point_on_a_control_is_written_as_it_and_other_actions_are_refused(mode):
    agent = agent_of(mode=mode, actions=["click"])
    reply = agent.write(action("CLICK", point=Point(x=10, y=10)), PAGE)
    assert agent.parse(reply, PAGE) == action("CLICK", mark=1)
    for other in (action("CLICK", point=HERE), action("CLICK", mark=1, text="Shift"), ACTIONS[1]):
        with pytest.raises(InexpressibleError):
            agent.write(other, PAGE)


@pytest.mark.parametrize(
    ("boxes", "reply"),
    [
        ([(130, 410, 200, 200)], "/click 200,500"),
        ([(130, 410, 30, 10)], "/click 150,415"),
        ([(121, 871, 14, 60)], "/click 130,900"),
        ([(130, 410, 200, 200), (190, 490, 20, 20)], "/click 230,510"),  # another one is there
    ],
)
def test_where_only_positions_are_allowed_an_element_is_its_roundest_one(boxes, reply):
    page = Observation(width=1000, height=1000)
    for mark, (x, y, width, height) in enumerate(boxes, 1):
        page.elements.add(mark=mark, role="button", x=x, y=y, width=width, height=height)
    agent = agent_of(mode="names", actions=["click_at"])
    assert agent.write(action("CLICK", mark=1), page) == reply


@settings(max_examples=150, deadline=None)
@given(
    st.sampled_from(STYLES),
    st.lists(st.sampled_from(AgentConfig(actions="all").actions), min_size=1, max_size=3),
    st.sampled_from([PAGE, Observation(width=9, height=9, url=PAGE.url)]),
    st.integers(),
)
def test_whatever_any_grammar_lets_through_parses(style, actions, page, seed):
    agent = agent_of(**style, actions=actions, grammar=True, text_chars=30)
    if not (pattern := agent.grammar(page)):
        return
    grammar, rng = llguidance.LLMatcher.grammar_from_regex(pattern), random.Random(seed)
    matcher, reply = llguidance.LLMatcher(TOKENIZER, grammar), []
    while not matcher.is_accepting():
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        reply.append(rng.choice(allowed))
        assert matcher.consume_token(reply[-1]), matcher.get_error()
    assert agent.parse(TOKENIZER.decode_str(reply), page).kind
    chance = agent.random_reply(page, rng)
    assert re.fullmatch(pattern, chance) and agent.parse(chance, page).kind


@pytest.mark.parametrize("most", [0, 7, 10, 28, 756, 1000, 1288])
def test_a_positions_pattern_matches_exactly_its_range(most):
    matches = [
        text
        for text in ("00", "01", *map(str, range(1400)))
        if re.fullmatch(number_up_to(most), text)
    ]
    assert matches == [str(number) for number in range(most + 1)]


CLICK = {"action": "click", "element_id": "1"}
CALL = json.dumps({"name": "web_interaction", "arguments": CLICK})
STRINGLY = {"name": "web_interaction", "arguments": json.dumps(CLICK)}


@pytest.mark.parametrize(
    "reply",
    [
        f"<tool_call>{json.dumps(STRINGLY)}</tool_call>",
        json.dumps(STRINGLY, sort_keys=True),
        json.dumps(json.loads(CALL), sort_keys=True, indent=2),
        f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>",
        f"Here it is:\n```\n{CALL}\n```",
        f"<tool_call>[{CALL}]</tool_call>",
        f"<tool_call>{json.dumps({'type': 'function', 'function': STRINGLY})}</tool_call>",
        json.dumps({"name": "web_interaction", "parameters": CLICK}),
        "<tool_call>\n<function=web_interaction>\n<parameter=action>\nclick\n</parameter>\n"
        "<parameter=element_id>\n1\n</parameter>\n</function>\n</tool_call>",
        f"Let me see.\n<think>Not {CALL.replace('1', '2')}</think>{CALL}",
    ],
)
def test_the_ordinary_shapes_of_a_call_are_carried_out(reply):
    assert agent_of().parse(reply, PAGE) == action("CLICK", mark=1)


def test_a_call_in_unfinished_reasoning_is_not_carried_out():
    with pytest.raises(MalformedActionError, match="no tool call"):
        agent_of().read(f"Let me see.\n<think>With {CALL} I would", PAGE)
    with pytest.raises(MalformedActionError, match="cut off"):
        agent_of().read(f"I could send {CALL} but", PAGE, truncated=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"action": "key", "keys": ["ctrl", "A"]}, action("PRESS", text="Control+a")),
        ({"action": "key", "keys": ["down", "down"]}, action("PRESS", text="ArrowDown ArrowDown")),
        ({"action": "double_click", "coordinate": [600, 600]}, action("DOUBLE_CLICK", point=HERE)),
        ({"action": "left_click_drag", "coordinate": [900, 100]}, action("DRAG", to_point=THERE)),
        (
            {"action": "left_click_drag", "coordinate": [600, 600], "coordinate2": [900, 100]},
            action("DRAG", point=HERE, to_point=THERE),
        ),
        (
            {"action": "middle_click", "coordinate": [600, 600]},
            action("CLICK", point=HERE, text="Control"),
        ),
        ({"action": "hscroll", "pixels": 5}, action("SCROLL", text="right")),
        ({"action": "terminate", "status": "success"}, action("ANSWER")),
    ],
)
def test_the_calls_that_qwen_was_trained_on_are_taken(arguments, expected):
    reply = json.dumps({"name": "computer_use", "arguments": arguments})
    assert agent_of(mode="coordinates").parse(reply, PAGE) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"action": "key", "keys": ["Banana"]}, "no key called"),
        ({"action": "key"}, "keys"),
        ({"action": "drag", "element_id": "1"}, "to_element_id"),
        ({"action": "drag", "element_id": "1", "to_element_id": "2", "path": [3]}, "path"),
        ({"action": "upload", "files": ["../secret"]}, "that the prompt lists"),
        ({"action": "switch_tab", "tab": 3}, "open tab"),
        ({"action": "select_text"}, "text"),
    ],
)
def test_a_faulty_argument_is_named(arguments, message):
    with pytest.raises(MalformedActionError, match=message):
        agent_of().parse(json.dumps({"name": "web_interaction", "arguments": arguments}), PAGE)


@pytest.mark.parametrize(
    "call",
    [
        "click(start_box='<|box_start|>(322,189)<|box_end|>')",
        "click(point='<point>322 189</point>')",
        'click(start_box="[312, 179, 332, 199]")',
    ],
)
def test_ui_tars_points_in_the_pixels_of_the_picture_that_it_gets(call):
    # 1280×768 reaches the model as 1288×756.
    agent = agent_of(mode="coordinates", format="ui-tars", coordinates="pixels")
    page = Observation(width=1280, height=768)
    reply = f"Thought: I click(it).\nAction: {call}"
    assert agent.parse(reply, page) == action("CLICK", point=Point(x=320, y=192))
    assert "[1288, 756]" in agent.messages("Go", [], page)[0].parts[0].text
    with pytest.raises(MalformedActionError, match="several"):
        agent.parse(f"{reply}\n\nwait()", page)


def test_a_smaller_picture_has_fewer_pixels():
    agent = agent_of(image_side=640, mode="coordinates", coordinates="pixels")
    page = Observation(width=1280, height=768)
    assert "[322, 196]" in agent.write(action("CLICK", point=Point(x=640, y=384)), page)


@pytest.mark.parametrize("mode", ["names", "marks", "coordinates"])
def test_a_prompt_has_the_tabs_the_files_and_without_screenshots_the_text(mode):
    def prompt(**settings):
        return agent_of(mode=mode, **settings).messages("Go", [], PAGE)[-1].parts[-1].text

    assert 'Mugs | [9] button "Pay"' in prompt(screenshots=False)
    assert "Help" in prompt() and "my cv (2).pdf" in prompt() and "Mugs" not in prompt()
    assert not re.search("Help|cv", prompt(actions=["click"]))


def test_a_prompt_that_only_clicks_names_is_as_short_as_ever():
    agent = agent_of(mode="names", actions=["click"], grammar=True)
    (turn,) = agent.messages("Go", [], PAGE)
    assert turn.parts[1].text == "Elements: Send, Note\nTask: Go\nName the element to click next."


def test_the_example_agent_plays_episodes(tmp_path):
    settings = ["tasks.eval=[pixels/colour]", "eval.episodes=6", f"run.dir={tmp_path / 'run'}"]
    done = surfrl("eval", "random", f"agent.mode={EXAMPLE}", "tasks.max_steps=3", *settings)
    assert done.returncode == 0, done.stderr
    # The page ends an episode only if a number became a click.
    ((episodes, steps),) = runs.query(
        tmp_path / "run", "SELECT count(*), sum(length) FROM episodes"
    )
    assert episodes == steps == 6
    agent = agent_of(mode=EXAMPLE, grammar=True, options={"question": "Well?"})
    assert agent.messages("Go", [], PAGE)[0].parts[1].text == "1. Send\n2. Note\nTask: Go\nWell?"
    assert agent.grammar(PAGE) == "1|2"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Mine = 3", "no subclass"),
        ("class Mine(Agent): pass", "abstract"),
        ("class Mine(Agent): messages = parse = None", "needs a grammar method"),
    ],
)
def test_a_faulty_agent_is_refused_with_the_cause(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(f"from surfrl.agent.base import Agent\n{source}")
    with pytest.raises(InputError, match=message):
        agent_of(mode=f"{tmp_path}/mine.py:Mine", grammar=True)


def test_settings_that_would_have_no_effect_are_refused():
    with pytest.raises(InputError, match="not one of names, changes, marks"):
        agent_of(mode="mark")
    for idle in ({"mode": "names", "format": "xml"}, {"format": "ui-tars"}, {"options": {"a": 1}}):
        with pytest.raises(ValidationError):
            AgentConfig(**idle)
