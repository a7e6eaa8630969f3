"""Pages that hang or crash, and processes that die."""

import os
import signal

import pytest

from surfrl.errors import NotFoundError, RunError, SiteError
from tests import browsing
from tests.browsing import eventually, gone
from tests.doubles.unruly_site import unruly_site


@pytest.fixture(scope="module")
def store():
    with browsing.store() as address:
        yield address


@pytest.fixture(scope="module")
def site():
    with unruly_site() as running:
        yield running


@pytest.fixture(scope="module")
def node(store):
    settings = ("browsers.pages=2", "browsers.step_seconds=10", "browsers.settle_seconds=0.5")
    with browsing.browsers(store, *settings) as running:
        yield running


@pytest.mark.parametrize("name", ["endless", "stuck-image", "restless"])
def test_a_page_that_never_comes_to_rest_is_still_observed(node, site, name):
    with node.open(f"{site.url}/{name}") as page:
        assert ("button", "Go") in page.elements
        assert page.click("Go").screenshot


def test_a_link_that_never_answers_is_the_sites_failure(node, site):
    with node.open(f"{site.url}/stuck-image") as page:  # noqa: SIM117
        with pytest.raises(SiteError, match="/never did not answer in time"):
            page.click("Never")


@pytest.mark.parametrize(
    "name", ["blocked-head", pytest.param("blocked-style", marks=pytest.mark.slow)]
)
def test_a_script_or_style_that_never_arrives_is_the_sites_failure(node, site, name):
    with pytest.raises(SiteError, match="/never did not answer in time"):
        node.open(f"{site.url}/{name}")


def test_a_site_that_never_answers_is_an_error(node, site):
    with pytest.raises(SiteError, match="did not answer"):
        node.open(f"{site.url}/never")
    assert node.leased() == 0


@pytest.mark.parametrize(
    ("name", "button"),
    [("frozen", "Freeze"), pytest.param("dialogs", "Nag", marks=pytest.mark.slow)],
)
def test_a_frozen_page_ends_its_lease_at_the_deadline_and_no_other(node, site, name, button):
    with node.open(f"{site.url}/plain") as other, node.open(f"{site.url}/{name}") as page:
        renderers = node.chromium("renderer")
        with pytest.raises(RunError, match="did not answer within 10 s"):
            page.click(button)
        with pytest.raises(NotFoundError):
            page.read()
        eventually(lambda: any(map(gone, renderers)))
        assert other.click("Go").title == "clicked Go"


@pytest.mark.slow
def test_a_page_that_freezes_as_it_loads_is_an_error(node, site):
    with pytest.raises(RunError, match="did not answer"):
        node.open(f"{site.url}/frozen-at-once")
    assert node.leased() == 0


@pytest.mark.slow
def test_a_storm_of_pop_ups_is_bounded(store, site):
    with browsing.browsers(store) as node, node.open(f"{site.url}/tabs") as page:
        page.click("Many")
        eventually(lambda: site.paths.count("/second") >= 12)
        page.act("wait", seconds=2)
        assert "tabs" in (page.act("go_back").title for _ in range(7))


@pytest.mark.parametrize(
    "victim", ["renderer", "browser", pytest.param("driver", marks=pytest.mark.slow)]
)
def test_a_killed_process_loses_its_leases_and_the_next_ones_work(node, site, victim):
    websites = (f"{site.url}/plain", "pixels/colour")
    seed = sum(victim.encode())  # a built-in page that was played before would need no tab
    pages = [node.open(website, seed=seed) for website in websites]
    (driver,) = node.process.children()
    victims = {
        "renderer": node.chromium("renderer"),
        "browser": node.chromium(),
        "driver": [driver],
    }
    for process in victims[victim]:
        process.kill()
    for page in pages:
        with pytest.raises(RunError):
            page.act("click", mark=1)
    for website in websites:
        with node.open(website) as page:
            assert page.elements
    eventually(lambda: len(node.process.children()) == 1)


def test_an_idle_lease_expires_and_an_oversized_chromium_is_replaced(store):
    settings = ("browsers.pages=1", "browsers.lease_seconds=1", "browsers.memory_mib=1")
    with browsing.browsers(store, *settings) as node:
        page = node.open("pixels/colour")
        first = node.chromium()
        eventually(lambda: node.leased() == 0)
        with pytest.raises(NotFoundError):
            page.act("click", mark=1)
        eventually(lambda: all(map(gone, first)))
        assert node.open("pixels/colour").elements


@pytest.mark.parametrize(
    "kill", [os.kill, pytest.param(os.killpg, marks=pytest.mark.slow)], ids=["service", "group"]
)
def test_no_browser_is_left_after_sigkill(store, site, kill):
    with browsing.browsers(store) as node:
        node.open(f"{site.url}/plain")
        family = node.process.children(recursive=True)
        assert len(family) > 3
        kill(node.process.pid, signal.SIGKILL)
        eventually(lambda: all(map(gone, family)))
