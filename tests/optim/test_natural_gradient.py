import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.devices import Spliced, get_device
from nnet.errors import ConfigError, FormatError
from nnet.optim import Preconditioner, fisher
from nnet.optim.natural_gradient import add_natural_gradient
from nnet.optim.preconditioner import finish_updates


class Textbook:
    """The method with whole dim x dim matrices, in float64."""

    def __init__(self, rank, update_period=1, alpha=4.0, num_samples_history=2000.0, num_minibatches_history=0.0):
        self.rank, self.period, self.alpha = rank, update_period, alpha
        self.samples, self.minibatches, self.t, self.frozen = num_samples_history, num_minibatches_history, 0, False

    def fisher(self):
        return self.r.T @ np.diag(self.d) @ self.r + self.rho * np.eye(self.r.shape[1])

    def update(self, x):
        n, dim = x.shape
        eta = 1 / self.minibatches if self.minibatches else min(0.9, 1 - np.exp(-n / self.samples))
        target = eta * x.T @ x / n + (1 - eta) * self.fisher()
        _, roots, self.r = np.linalg.svd(self.r @ target, full_matrices=False)
        roots = np.maximum(roots, self.rho * (1 - eta))
        rho, floor = (np.trace(target) - roots.sum()) / (dim - self.rank), max(1e-10, 5e-4 * roots[0])
        self.d, self.rho = np.maximum(roots - rho, floor), max(rho, floor)

    def __call__(self, x):
        n, dim = x.shape
        if dim == 1:
            return x
        if self.t == 0:
            self.rank = rank = min(self.rank, dim - 1)
            self.r = np.array([[(c % rank == r) * (1.1 if c == r else 1) for c in range(dim)] for r in range(rank)])
            self.r /= np.linalg.norm(self.r, axis=1, keepdims=True)
            self.d, self.rho = np.full(rank, 1e-10), 1e-10
            for _ in range(3 if n > rank else 1):
                self.update(x)
        smoothing = self.alpha * (self.rho + self.d.sum() / dim)
        y = x @ np.linalg.inv(self.fisher() + smoothing * np.eye(dim))
        if not self.frozen and (self.t <= 10 or (self.t - 10) % self.period == 0):
            self.update(x)
        self.t += 1
        return y * np.linalg.norm(x) / np.linalg.norm(y)


def draw(rng, rows, dim):
    return rng.standard_normal((rows, dim)) * np.geomspace(3, 0.3, dim) + 0.5


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def preconditioned(preconditioner, device, x):
    rows = device.matrix(x)
    return preconditioner.precondition(rows).item() * rows.numpy()


def check_rows(device, tolerance, rows, dim, **settings):
    rng, ours, textbook = np.random.default_rng(1), Preconditioner(**settings), Textbook(**settings)
    for step in range(17):
        ours.frozen = textbook.frozen = step in (0, 5)
        x = draw(rng, rows, dim)
        assert error(preconditioned(ours, device, x), textbook(x)) < tolerance, step


@given(st.integers(1, 12), st.integers(1, 6), st.integers(1, 4), st.sampled_from([0.0, 4.0]), st.floats(1, 8))
def test_rows_follow_the_textbook_in_float64(dim, rank, period, minibatches, alpha):
    settings = {"rank": rank, "update_period": period, "alpha": alpha, "num_minibatches_history": minibatches}
    check_rows(get_device("reference"), 1e-8, 30, dim, num_samples_history=100.0, **settings)


def test_rows_follow_the_textbook(device):
    check_rows(device, 1e-4, 100, 21, rank=5, update_period=4, num_samples_history=300.0)


def check_affine(device, tolerance, rows, inputs, outputs, has_bias):
    """The input has two parts, and a gap between them."""
    rng = np.random.default_rng(2)
    ours, textbook = ([kind(4, 2, num_samples_history=200.0) for _ in "io"] for kind in (Preconditioner, Textbook))
    for step in range(14):
        x, dy, start = draw(rng, rows, inputs), draw(rng, rows, outputs), draw(rng, outputs, inputs + 1)
        x[:, 3] = 0
        whole, derivative = device.matrix(x), device.matrix(dy)
        weights, bias = device.matrix(start[:, :-1]), device.matrix(start[:, -1])
        spliced = Spliced(rows, inputs, [(0, whole[:, :3]), (4, whole[:, 4:])])
        add_natural_gradient(weights, bias if has_bias else None, spliced, derivative, 0.5, *ours)
        if step % 2:
            finish_updates({each: each.report.numpy() for each in ours if each.report})
        wanted = 0.5 * textbook[1](dy).T @ textbook[0](np.c_[x, np.ones(rows)] if has_bias else x)
        found = np.c_[weights.numpy(), bias.numpy().T] - start
        assert error(found[:, : inputs + has_bias], wanted) < tolerance, step
        assert np.array_equal(whole.numpy(), x.astype(device.dtype))
        assert np.array_equal(derivative.numpy(), dy.astype(device.dtype))


# The gradient is corrected on both sides, on neither, on the input side, on the output side; and one output.
SHAPES = [(200, 13, 9), (12, 50, 60), (20, 70, 9), (20, 9, 70), (60, 9, 1)]


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_affine_update_follows_the_textbook(device, shape, has_bias):
    check_affine(get_device("reference"), 1e-8, *shape, has_bias)
    check_affine(device, 2e-4, *shape, has_bias)


@pytest.mark.parametrize("kind", ["zero", "one row", "constant", "tiny", "huge"])
def test_degenerate_rows_keep_their_norm_and_an_orthogonal_basis(device, kind):
    rng, preconditioner = np.random.default_rng(3), Preconditioner(8)
    for _ in range(5):
        x = draw(rng, 1 if kind == "one row" else 50, 30)
        x = np.ones_like(x) if kind == "constant" else x * {"zero": 0, "tiny": 1e-12, "huge": 1e7}.get(kind, 1)
        assert np.linalg.norm(preconditioned(preconditioner, device, x)) == pytest.approx(np.linalg.norm(x), rel=1e-4)
        basis = preconditioner.state()["basis"]
        basis /= np.linalg.norm(basis, axis=1, keepdims=True)
        assert np.abs(basis @ basis.T - np.eye(8)).max() < 0.05


def test_a_nan_comes_through_but_does_not_spoil_the_estimate(device):
    rng, preconditioner = np.random.default_rng(4), Preconditioner(3)
    preconditioned(preconditioner, device, draw(rng, 20, 8))
    before = preconditioner.state()["basis"]
    assert np.isnan(preconditioned(preconditioner, device, np.full((20, 8), np.nan))).all()
    assert np.array_equal(preconditioner.state()["basis"], before)


def test_a_restored_preconditioner_gives_the_same_bytes(device):
    rng, first, second = np.random.default_rng(5), Preconditioner(4, 3), Preconditioner(4, 3)
    for _ in range(16):
        second.restore(first.state(), device)
        for x in draw(rng, 60, 11), draw(rng, 60, 11):
            assert np.array_equal(preconditioned(first, device, x), preconditioned(second, device, x))


def test_bad_settings_and_states_are_refused():
    with pytest.raises(ConfigError, match="rank must be at least 1"):
        Preconditioner(0)
    with pytest.raises(FormatError, match="damaged"):
        Preconditioner(2).restore({"calls": 1, "basis": np.ones((3, 9)), "d": np.ones(3), "rho": 1.0}, get_device())


@given(st.integers(1, 7), st.integers(2, 9))
def test_the_number_of_threads_changes_no_bit_of_a_decomposition(count, threads):
    images = np.random.default_rng(count).standard_normal((count, 6, 10))
    grams = images @ images.swapaxes(1, 2)
    values, vectors = fisher.decompose(grams, threads)
    assert all(map(np.array_equal, (values, vectors), fisher.decompose(grams, 1)))
    np.testing.assert_allclose(vectors.swapaxes(1, 2) * values[:, None] @ vectors, grams, atol=1e-10)
