import contextlib
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surfrl.agent.base import MalformedActionError
from surfrl.agent.names import NamesAgent
from surfrl.config.agent import AgentConfig
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.episode_pb2 import EpisodeStep

AGENT = NamesAgent(AgentConfig(mode="names", grammar=True))
NAMES = st.lists(st.sampled_from(["ok", "ok 2", "", "/back", "a: b"]) | st.text(), max_size=8)


def page(names, role="textbox"):
    elements = [pb.Element(mark=n, role=role, name=name) for n, name in enumerate(names, 1)]
    return pb.Observation(screenshot="0" * 64, elements=elements)


@given(NAMES, st.data())
def test_whatever_the_grammar_allows_parses(names, data):
    observation = page(names)
    AGENT.parse(data.draw(st.from_regex(AGENT.grammar(observation), fullmatch=True)), observation)


@given(NAMES)
def test_every_element_can_be_clicked_whatever_its_name(names):
    agent = NamesAgent(AgentConfig(mode="names", grammar=True, actions=["click"]))
    observation, rng = page(names), random.Random(0)
    replies = {agent.random_reply(observation, rng) for _ in range(200 * bool(names))}
    assert all(re.fullmatch(agent.grammar(observation), reply) for reply in replies)
    assert sorted(agent.parse(reply, observation).mark for reply in replies) == [
        element.mark for element in observation.elements
    ]


@given(st.text())
def test_any_reply_is_an_action_or_a_named_mistake(reply):
    with contextlib.suppress(MalformedActionError):
        assert AGENT.parse(reply, page(["ok"])).kind


def test_typing_and_commands():
    typed = AGENT.parse(" Search: red: shoes", page(["Search"]))
    assert (typed.kind, typed.mark, typed.text) == (pb.ACTION_KIND_TYPE, 1, "red: shoes")
    assert AGENT.parse("/answer 42", page([])).text == "42"


@pytest.mark.parametrize("reply", ["", "OK", "/scroll sideways", "/answer"])
def test_a_malformed_reply_is_told_so_and_becomes_no_action(reply):
    with pytest.raises(MalformedActionError) as mistake:
        AGENT.parse(reply, page(["ok"]))
    steps = [EpisodeStep(reply=reply, error=str(mistake.value))]
    assert str(mistake.value) in AGENT.messages("Go", steps, page(["ok"]))[-1].parts[-1].text
