"""Checks that need no model: on the last page, and on the answer's exact words."""

import unicodedata
from urllib.parse import unquote_plus

from surfrl.tasks.task import Expectation
from surfrl.v1.browsers_pb2 import ReadPageResponse
from surfrl.v1.episode_pb2 import Episode, Finding


def needs_page(expect: Expectation) -> bool:
    return bool(expect.text or expect.selector)


def check_expectation(
    expect: Expectation, episode: Episode, page: ReadPageResponse
) -> list[Finding]:
    findings = []

    def note(check: str, passed: bool, reason: str) -> None:
        findings.append(Finding(check=check, passed=passed, reason=reason[:300]))

    if expect.url:
        url = page.url or last_url(episode)
        passed = _holds(unquote_plus(url), unquote_plus(expect.url))
        note(f"The address holds '{expect.url}'", passed, f"It is {url}")
    text = page.text
    if expect.selector:
        matched = expect.selector in page.matches
        text = page.matches[expect.selector] if matched else ""
        reason = f"It reads: {text}" if matched else "Nothing matches"
        note(f"An element matches '{expect.selector}'", matched, reason)
    if expect.text:
        passed = _holds(text, expect.text)
        where = "The element" if expect.selector else "The page"
        note(f"{where} says '{expect.text}'", passed, "Found" if passed else "Not found")
    if expect.answer:
        answered = episode.HasField("answer")
        passed = answered and _bare(episode.answer) == _bare(expect.answer)
        reason = f"It is: {episode.answer}" if answered else "The agent gave no answer"
        note(f"The answer is '{expect.answer}'", passed, reason)
    return findings


def last_url(episode: Episode) -> str:
    return episode.last.url or (episode.steps[-1].observation.url if episode.steps else "")


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _bare(answer: str) -> str:
    return _plain(answer).removesuffix(".").strip("\"'").removesuffix(".")


def _holds(text: str, wanted: str) -> bool:
    """Contains it, and not as part of a longer number: "/item/1" is not in "/item/12"."""
    text, wanted = _plain(text), _plain(wanted)
    start = text.find(wanted)
    while start >= 0:
        end = start + len(wanted)
        longer_before = wanted[:1].isdigit() and text[start - 1 : start].isdigit()
        if not longer_before and not (wanted[-1:].isdigit() and text[end : end + 1].isdigit()):
            return True
        start = text.find(wanted, start + 1)
    return False
