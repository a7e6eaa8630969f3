"""The names agent with a prompt that only grows: the first page whole, and then what changed.

Each prompt extends the one before, so engine and learner compute an episode's text once.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from surfrl.agent.names import NamesAgent, named_elements, with_value
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.common_pb2 import Message, Part
from surfrl.v1.episode_pb2 import EpisodeStep


class ChangesAgent(NamesAgent):
    """After `agent.history` steps the prompt begins anew, from the page as it then is."""

    def messages(
        self, instruction: str, steps: Sequence[EpisodeStep], observation: pb.Observation
    ) -> list[Message]:
        history = self.config.history
        start = len(steps) - len(steps) % (history + 1)
        pages = [*(step.observation for step in steps), observation]
        first = pages[start]
        pieces: list[str | Part] = [*self._asking(first), f"Task: {instruction}"]
        pieces += [f"Did: {step.reply.strip()}" for step in steps[max(0, start - history) : start]]
        pieces += [*self._picture(first), *self._text(first)]
        pieces += [*_by_role(named_elements(first)), *self._beside(first)]
        for index in range(start, len(pages)):
            if index > start:
                pieces += self._change(steps[index - 1], pages[index])
            if notice := (index and steps[index - 1].error) or pages[index].notice:
                pieces.append(f"Note: {notice}")
        parts: list[Part] = []
        for piece in pieces:
            if isinstance(piece, Part):
                parts.append(piece)
            elif parts and parts[-1].HasField("text"):
                parts[-1].text += f"\n{piece}"
            else:
                parts.append(Part(text=piece))
        return [Message(role="user", parts=parts)]

    def _picture(self, page: pb.Observation) -> list[Part]:
        return [Part(image=page.screenshot)] if self.config.screenshots else []

    def _change(self, step: EpisodeStep, page: pb.Observation) -> Iterator[str | Part]:
        yield f"Did: {step.reply.strip()}"
        old, new = named_elements(step.observation), named_elements(page)
        gone = [name for name in old if name not in new]
        if list(old) != list(new):
            yield from self._picture(page)
        if 2 * len(gone) > len(new):
            yield "Now:"
            old = {}
        elif gone:
            yield f"Gone: {', '.join(gone)}"
        # The reply itself says what became of its target.
        changed = {
            name: element
            for name, element in new.items()
            if name not in old
            or (old[name].value != element.value and old[name].mark != step.action.mark)
        }
        yield from _by_role(changed)
        before = step.observation
        known = {*self._text(before), *self._beside(before), *self._asking(before)}
        lines = (*self._text(page), *self._beside(page), *self._asking(page))
        yield from (line for line in lines if line not in known)


def _by_role(named: Mapping[str, pb.Element]) -> list[str]:
    """A line for each run of elements with one role, in the page's order."""
    return [
        f"{role}: {', '.join(with_value(*each) for each in run)}"
        for role, run in itertools.groupby(named.items(), lambda each: each[1].role)
    ]
