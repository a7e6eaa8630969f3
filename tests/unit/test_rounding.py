"""bfloat16's rounding must not stop a run that is right, nor hide one that is wrong."""

import pytest
import torch

from surfrl.errors import RunError
from surfrl.inference.proof import prove
from surfrl.learner.trainer import check_gap
from surfrl.learner.versions import score_probes
from surfrl.models.probes import PROBE_NAMES, SPARE_ENDINGS, probe_prompt
from surfrl.v1.learner_pb2 import TrainStepResponse
from tests.learning import Student, sample, start_engine, tiny_config
from tests.models import prompt_of

CONFIG, LENGTH = tiny_config("model.dtype=bfloat16"), 24
ENDINGS = ("", *SPARE_ENDINGS)


@pytest.fixture(scope="module")
def student():
    return Student(CONFIG)


async def proof_when_off(student, name, endings):
    """The real engine's proof, but for 3 nats added to one probe with each of these endings."""
    off = {probe_prompt(student.processor, name, 1, LENGTH, end).ids for end in endings}
    engine = await start_engine(CONFIG)
    score = engine.score

    async def score_badly(prompt, ids):
        return [each - 3 * (prompt.ids in off) for each in await score(prompt, ids)]

    engine.score = score_badly
    try:
        return await prove(
            engine, student.processor, score_probes(student.forward, 1, LENGTH), None
        )
    finally:
        await engine.close()


@pytest.mark.parametrize("name", PROBE_NAMES)
async def test_a_probe_passes_on_any_one_ending_and_fails_on_none(student, name):
    assert (await proof_when_off(student, name, ENDINGS[:-1])).gaps[name] < 0.05
    with pytest.raises(RunError, match=rf"failed the probe.* {name} (3|2\.9)"):
        await proof_when_off(student, name, ENDINGS)


def test_unchanged_weights_score_the_fixed_probes_the_same_in_every_version(student):
    first, *later = (score_probes(student.forward, version, LENGTH).scores for version in range(8))
    for scores in later:
        assert (scores["text"], scores["image"]) == (first["text"], first["image"])
        assert scores["fresh"] != first["fresh"]


@pytest.mark.parametrize(
    ("gap", "tokens", "dtype"),
    [
        (0.125, 1, torch.float32),
        (0.125, 10_000, torch.bfloat16),
        (2, 1, torch.bfloat16),
        (float("nan"), 1, torch.bfloat16),
    ],
)
def test_one_rounded_logit_stops_no_run_but_a_real_gap_does(gap, tokens, dtype):
    check_gap(TrainStepResponse(logprob_gap=0.125, compared_tokens=1), 0.1, torch.bfloat16)
    with pytest.raises(RunError, match="disagree"):
        check_gap(TrainStepResponse(logprob_gap=gap, compared_tokens=tokens), 0.1, dtype)


async def test_a_groups_repeats_of_one_rounding_stop_no_run_but_as_many_different_gaps_do():
    student, engine = Student(CONFIG), await start_engine(CONFIG)
    prompt = prompt_of(student.processor, "Go")
    samples = [await sample(engine, prompt, seed, max_tokens=1) for seed in range(16)]
    await engine.close()
    for each in samples:
        each.logprobs[0] -= 0.5

    def check(own):
        result = student.updater.step(1, [student.minibatch(own, [0] * len(own), [prompt])])
        check_gap(result, 0.1, torch.bfloat16)
        return result.compared_tokens

    assert check(samples[:1] * 16) == 1
    with pytest.raises(RunError, match=r"disagree by 0\.[45]"):
        check(samples)
