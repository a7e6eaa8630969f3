"""Starts the connector's adapter on what differs between the screenshots of a task.

They are nearly alike, and so are their tokens: the shape in `count-sides` is a hundredth of their
mean square. An adapter's random first matrix passes on mostly what they share, and gradients are
slow to find the rest. Here that matrix is fitted, by ridge regression, to give each task's
principal components in rows of its own. The second matrix is still zero, so the policy stays.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from surfrl.learner.forward import Forward
from surfrl.learner.ranks import Ranks
from surfrl.models import weights
from surfrl.models.policy import Policy
from surfrl.models.tokens import Picture

# Of a component, in deviations of the connector's output. It multiplies the second matrix's steps,
# which at the other adapters' learning rate would not be felt beside that output.
_SIZE = 50
_LEAST_COMPONENTS = 16  # for a task; where the rank has too few rows for that, tasks share them
_RIDGE = 1e-4  # of a token's mean squared length
_FAINT = 1e-6  # of the tokens' mean square; a component with less may be rounding
_MAX_TOKENS = 4096  # of a task, and in the regression; time grows with their cube


@torch.no_grad()
def aim(forward: Forward, ranks: Ranks, tasks: Sequence[Sequence[Picture]]) -> None:
    """Every rank calls this with the same screenshots of each task, and the first one fits."""
    policy, varied = forward.policy, [pictures for pictures in tasks if len(pictures) > 1]
    if not varied:
        return
    own_part = varied if ranks.rank == 0 else []
    seen = ranks.together(lambda: forward.run(lambda: [_see(policy, each) for each in own_part]))
    forward.release()
    down = policy.connector.lora_A["default"].weight
    if seen:
        inputs, squares = zip(*seen, strict=True)
        matrix = _SIZE * torch.stack(squares).mean().sqrt() * _fit(inputs, len(down))
        for rank in range(1, ranks.size):
            ranks.send(matrix, rank)
    else:
        matrix = ranks.receive(down.shape, torch.float32, 0)
    own, rows = weights.local_part(down)
    own += matrix[rows].to(own)


def _see(policy: Policy, pictures: Sequence[Picture]) -> tuple[Tensor, Tensor]:
    """The connector's inputs [pictures, tokens, width], and the mean square of its output."""
    most = _MAX_TOKENS // (pictures[0].rows * pictures[0].columns)
    inputs = torch.stack(policy.features(pictures[:most]))[:, :, 0]
    return inputs.float().cpu(), policy.connector(inputs).float().square().mean().cpu()


def _fit(tasks: Sequence[Tensor], rank: int) -> Tensor:
    """[rank, width]. It takes a token to its task's components, and to 0 in other tasks' rows."""
    count, targets = min(rank, max(_LEAST_COMPONENTS, rank // len(tasks))), []
    for number, own in enumerate(tasks):
        found = _components(own)[:, :count]
        targets.append(torch.nn.functional.pad(found, (0, rank - found.shape[1])))
        targets[-1] = targets[-1].roll(number * count, 1)
    tokens, wanted = torch.cat([own.flatten(0, 1) for own in tasks]), torch.cat(targets)
    wanted *= (len(wanted) / max(1, len(tasks) * count / rank)) ** 0.5  # a row's variance is 1
    kept = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))[:_MAX_TOKENS]
    tokens, wanted = tokens[kept], wanted[kept]
    gram = (tokens @ tokens.T).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    mixture: Tensor = torch.linalg.solve(gram, wanted.double())
    return mixture.float().T @ tokens


def _components(inputs: Tensor) -> Tensor:
    """[pictures × tokens, components], the strongest first and each of length 1: how a token
    differs from the same one of the other pictures."""
    centred = (inputs - inputs.mean(0)).flatten(0, 1)
    variances, vectors = torch.linalg.eigh(centred @ centred.T)
    strong: Tensor = vectors[:, variances > _FAINT * inputs.square().sum()]
    return strong.flip(1)
