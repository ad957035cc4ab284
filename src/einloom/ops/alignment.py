"""Connectionist temporal classification (Graves et al., 2006)."""

from __future__ import annotations

import math
from typing import Any

from einloom.core.control import scan
from einloom.core.convert import operand
from einloom.core.formula import element, known, refuse
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ops.cast import to
from einloom.ops.create import arange, full_like
from einloom.ops.join import stack
from einloom.ops.loss import reduced
from einloom.ops.pad import pad
from einloom.ops.pointwise import where


@operator
def _ctc(
    log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int, reduction: str, zero_infinity: bool
) -> Tensor:
    (steps, batch, _), longest = log_probs.shape, targets.shape[1]
    wrong = ((frames < 0) | (frames > steps) | (lengths < 0) | (lengths > longest)).any()
    refuse(element(wrong, ()), ValueError(f"the lengths must be from 0 to {steps} frames, and to {longest} labels"))
    # The states are the labels, with a blank before, between and after them.
    labels, place = where(arange(longest) < lengths[:, None], targets.long(), blank), arange(2 * longest + 1)
    states = pad(stack([full_like(labels, blank), labels], 2).flatten(1), (0, 1), value=blank)
    may_skip = states != pad(states, (2, 0), value=blank)[:, :-2]
    emissions = to(log_probs, log_probs.dtype.compute).gather(2, states.expand(steps, -1, -1))

    def step(scores: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        earlier = pad(scores, (2, 0), value=-math.inf)
        moved = stack([scores, earlier[:, 1:-1], where(may_skip, earlier[:, :-2], -math.inf)]).logsumexp(0)
        return where(given[1] < frames[:, None], moved + given[0], scores), None

    start = to(where(place == 0, 0.0, -math.inf), emissions.dtype).expand(batch, -1)
    scores, end = scan(step, start, (emissions, arange(steps)))[0], 2 * lengths[:, None]
    losses = -where((place == end) | (place == end - 1), scores, -math.inf).logsumexp(1)
    losses = where(losses == math.inf, 0, losses) if zero_infinity else losses
    return to(reduced(losses / lengths.clamp(min=1) if reduction == "mean" else losses, reduction), log_probs.dtype)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negated log-likelihood of label sequences, over all their alignments to `(frames, batch, classes)`.

    `targets` has a padded row for each sequence or, outside `jit`, all of them end to end.
    """
    scores = operand(log_probs)
    targets = operand(targets).to(scores.device)
    frames, lengths = (operand(each).reshape(-1).long().to(scores.device) for each in (input_lengths, target_lengths))
    if alone := scores.ndim == 2:
        scores, targets = scores[:, None], targets.reshape(1, -1)
    if scores.ndim != 3 or not len(frames) == len(lengths) == scores.shape[1] or not 0 <= blank < scores.shape[2]:
        raise ValueError(f"scores of shape {log_probs.shape} do not fit {len(frames)} lengths, and the blank {blank}")
    if targets.ndim == 1:
        counts = known(lengths, "the length of the longest target")
        if counts.sum() != len(targets) or counts.min(initial=0) < 0:
            raise ValueError(f"the lengths {counts.tolist()} do not divide up {len(targets)} labels")
        places = (lengths.cumsum(0) - lengths)[:, None] + arange(int(counts.max(initial=0)), device=lengths.device)
        targets = targets[places.clamp(max=max(len(targets) - 1, 0))]
    if targets.ndim != 2 or len(targets) != len(lengths):
        raise ValueError(f"targets of shape {targets.shape} do not fit a batch of {len(lengths)}")
    losses = _ctc(scores, targets, frames, lengths, blank, reduction, zero_infinity)
    return losses[0] if alone and reduction == "none" else losses
