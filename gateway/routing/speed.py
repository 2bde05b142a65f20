"""Learns how fast one engine is, from the timings of ordinary requests.

Any stretch of a request's life lasts the sum of the work that the engine did meanwhile, each kind
at its own rate. A Kalman filter tracks the logarithms of the rates, so it suits a CPU and a GPU
alike, and it expects them to change together, as they do when a card throttles.
"""

import math
from typing import NamedTuple

import numpy as np


class Terms(NamedTuple):
    """Amounts of each kind of work, or the seconds that one unit of each takes."""

    request: float  # what every request pays: the network, tokenizing, the step under way
    token: float  # a prefilled token
    pair: float  # a prefilled token attending to an earlier one
    step: float  # a decode step
    sequence: float  # a sequence in a decode step
    context: float  # a token attended to in a decode step


FIRST_GUESS = Terms(request=0.02, token=5e-5, pair=2e-9, step=0.01, sequence=5e-5, context=3e-8)  # orders of magnitude

_TOGETHER, _APART = np.ones((6, 6)), np.eye(6)
_IGNORANCE = 4.0 * _TOGETHER + 1.0 * _APART
_DRIFT_PER_S = 2e-3 * _TOGETHER + 2e-4 * _APART
_NOISE = 0.25**2
_SURPRISE = 2.0  # in standard deviations
_PULL = 0.002  # towards the proportions of the first guess
_RANGE = 16.0


class Speed:
    def __init__(self) -> None:
        self.rates = FIRST_GUESS
        self.samples = 0
        self.sampled_at = -math.inf
        self._logs = np.zeros(len(FIRST_GUESS))  # relative to the first guess
        self._doubt = _IGNORANCE.copy()
        self._surprises = 0  # in a row, signed

    def doubt(self) -> None:
        """The engine may have changed."""
        self.samples = 0
        self._doubt = _IGNORANCE.copy()

    def learn(self, work: Terms, seconds: float, now: float) -> None:
        parts = np.multiply(work, self.rates)
        predicted = float(parts.sum())
        if seconds <= 0 or predicted <= 0:
            return
        shares = parts / predicted
        error = math.log(seconds / predicted)
        doubt = self._doubt
        if doubt.trace() < _IGNORANCE.trace():
            doubt += _DRIFT_PER_S * min(now - self.sampled_at, 60.0)
        usual = _SURPRISE * math.sqrt(shares @ doubt @ shares + _NOISE)
        sign = (error > usual) - (error < -usual)
        self._surprises = self._surprises + sign if sign * self._surprises > 0 else sign
        if abs(self._surprises) >= 3:  # no accident: the engine has changed speed
            doubt += _NOISE * (_TOGETHER + np.diag(shares))
        else:
            error = max(-usual, min(usual, error))
        spread = doubt @ shares
        gain = spread / (shares @ spread + _NOISE)
        doubt -= np.outer(gain, spread)
        logs = self._logs + gain * error
        # Uniform traffic cannot tell the rates apart, and one that wandered to nothing would never come back.
        logs -= (logs - logs.sum() / len(logs)) * _PULL
        self._logs = logs.clip(-_RANGE, _RANGE)
        self.rates = Terms(*(np.exp(self._logs) * FIRST_GUESS).tolist())
        self.samples += 1
        self.sampled_at = now
