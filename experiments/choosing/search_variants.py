"""Surrogates to compare with the shipped one."""

import numpy as np

from bbt_ipt.optimizers.surrogate import Surrogate


class Forgetful(Surrogate):
    """The simplest version: each round probes afresh, and fits the slopes to its own probes alone."""

    def _probes(self) -> np.ndarray:
        self._points, self._details = [], []
        return super()._probes()


class Ensemble(Surrogate):
    """After the first round, probes are drawn from the Gauss-Newton posterior, as in ensemble Kalman inversion."""

    def _probes(self) -> np.ndarray:
        probes = super()._probes()
        if self._centre_detail is None:
            return probes
        slopes = self._slopes(self._centre_detail).reshape(len(self._centre), *self._centre_detail.shape)
        slopes = (slopes - slopes.mean(1, keepdims=True)).reshape(len(self._centre), -1)
        values, vectors = np.linalg.eigh(slopes @ slopes.T + np.eye(len(slopes)))
        moves = (probes - self._centre) @ (vectors / values**0.5) @ vectors.T
        return self._centre + self._probe_distance * moves / np.linalg.norm(moves, axis=1, keepdims=True)
