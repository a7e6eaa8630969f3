import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surfrl.algorithms.advantages import group_advantages
from surfrl.algorithms.losses import LossInputs, decoupled_loss, likelihood_loss
from surfrl.config.training import AlgorithmConfig
from surfrl.runs.summary import wilson


def reference_loss(current, proximal, behaviour, advantage):
    """One token's loss and its derivative, from the formula, in plain Python."""
    ratio, weight = math.exp(current - proximal), math.exp(proximal - behaviour)
    weight = 0 if weight > 5 else weight
    free, clipped = -advantage * ratio, -advantage * min(max(ratio, 0.8), 1.2)
    loss, slope = (free, free) if free >= clipped else (clipped, 0)
    if advantage < 0 and loss > -3 * advantage:
        loss, slope = -3 * advantage, 0
    return weight * loss, weight * slope


def test_the_loss_agrees_with_the_formula_in_values_and_gradients():
    generator = torch.Generator().manual_seed(0)
    current, proximal, behaviour = -3 * torch.rand(3, 4000, generator=generator).double()
    advantages = torch.randn(4000, generator=generator).double()
    current[:100] = proximal[:100]
    current.requires_grad_()
    losses = decoupled_loss(LossInputs(current, proximal, behaviour, advantages), AlgorithmConfig())
    losses.sum().backward()
    rows = torch.stack([current, proximal, behaviour, advantages], 1).tolist()
    expected = torch.tensor([reference_loss(*row) for row in rows], dtype=torch.float64)
    torch.testing.assert_close(losses, expected[:, 0])
    torch.testing.assert_close(current.grad, expected[:, 1])


@given(*[st.floats(-1000, 0)] * 3, st.floats(-3, 3))
def test_the_loss_and_its_gradient_are_finite_for_any_log_probabilities(a, b, c, advantage):
    current = torch.tensor([a], requires_grad=True)
    inputs = LossInputs(current, *(torch.tensor([each]) for each in (b, c, advantage)))
    loss = decoupled_loss(inputs, AlgorithmConfig())
    loss.backward()
    assert loss.isfinite().all() and current.grad.isfinite().all()


def test_cloning_is_the_negative_log_likelihood():
    logprobs = torch.tensor([-1.0, -2.0])
    inputs = LossInputs(logprobs, logprobs - 9, logprobs + 9, torch.ones(2))
    assert likelihood_loss(inputs, AlgorithmConfig()).tolist() == [1, 2]


def test_advantages_follow_the_formula():
    rewards = [1, 0, 0, 0.5]
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    expected = [(reward - mean) / (deviation + 1e-5) / 10 for reward in rewards]
    assert group_advantages(rewards, 10) == pytest.approx(expected)


@given(st.lists(st.floats(0, 1) | st.floats(0.5, 0.5 + 1e-7), max_size=64))
def test_advantages_are_finite_bounded_and_centred_for_any_rewards(rewards):
    advantages = group_advantages(rewards, 1)
    assert len(advantages) == len(rewards)
    assert all(abs(each) <= math.sqrt(len(rewards)) for each in advantages)
    assert abs(sum(advantages)) < 1e-6


@pytest.mark.parametrize("rewards", [[1], [0.1] * 8, [0.3, 0.1 + 0.2]])
def test_a_group_of_one_or_of_equal_rewards_teaches_nothing(rewards):
    assert not any(group_advantages(rewards, 10))


def test_the_interval_is_wilsons():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
