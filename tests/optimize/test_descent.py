"""Mini-batch descent in the eigenbasis: its algebra, its state, its guard and its defaults."""

import functools

import numpy as np
import pytest
import safetensors.numpy

from gnopt.backend import to_host
from gnopt.errors import ConvergenceError, FormatError, InputError
from gnopt.optimize.eigenbasis import basis, descent, pace
from gnopt.optimize.eigenbasis.descent import Descent, default_batch_size
from tests.standin.arrays import STATE

# Both sides long, one or the other long, neither, a convolution, a gain and shift, a scalar, and nothing.
SHAPES = [(70, 80), (70,), (5, 70), (70, 4), (6, 2, 3, 3), (6,), (6,), (), (0, 3)]


def draw(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape)) for shape in shapes]


def bowl(parameters, step):
    """Return the gradients and the loss of a batch whose minimum is scattered about a fixed point."""
    shapes = [parameter.shape for parameter in parameters]
    terms = zip(parameters, draw(1, shapes), draw(100 + step, shapes), strict=True)
    gradients = [np.asarray(parameter - centre - noise / 2) for parameter, centre, noise in terms]
    return gradients, sum(np.sum(gradient**2) for gradient in gradients) / 2


def run(optimizer, parameters, steps):
    return [optimizer.step(*bowl(parameters, step)) for step in steps]


def flat(parameters):
    return np.concatenate([np.ravel(to_host(parameter)) for parameter in parameters])


# The algebra


def leading_vectors(factor, count):
    return np.linalg.eigh(factor)[1][:, ::-1][:, :count]


def frame(vectors):
    length, count = vectors.shape
    if count == length:
        return vectors
    return np.hstack([vectors, np.eye(length) - vectors @ vectors.T])


@pytest.mark.parametrize(("units", "inputs"), [(6, 5), (70, 80), (7, 90), (90, 7)])
def test_a_step_is_adams_in_the_frames_of_the_kronecker_factors(units, inputs):
    shapes = [(units, inputs), (units,)]
    parameters = draw(0, shapes)
    scale = np.sqrt(np.mean(parameters[0] ** 2))
    optimizer = Descent(parameters, 1000)
    run(optimizer, parameters, range(51))
    before = optimizer.state()
    grid = np.column_stack(parameters)
    gradients, _ = bowl(parameters, 51)
    optimizer.step(gradients, None)
    after = optimizer.state()

    gradient = np.column_stack(gradients) / optimizer._clock.unit
    right = frame(before["block.0.vectors.0"])
    left = frame(before["block.0.vectors.1"])
    z = left.T @ gradient @ right
    mean = 0.95 * before["mean.0"] + 0.05 * z
    square = 0.975 * before["block.0.mean_square"] + 0.025 * z**2
    noise = np.sum(before["block.0.boost"] * np.sqrt(before["block.0.mean_square"]))
    ratio = (0.95 * mean + 0.05 * z) / (np.sqrt(square) + pace.DAMPING * noise / z.size)
    is_steady = (ratio**2 > pace.STEADY * 0.05) & (z * before["mean.0"] > 0)
    boost = np.maximum(before["block.0.boost"] * np.where(is_steady, pace.GROWTH, pace.DECAY), 1)
    rate = pace.RATE * pace.BLIND_CAP * scale * (1000 - 51) / 1000
    expected = grid - rate * left @ (boost * ratio) @ right.T
    np.testing.assert_allclose(np.column_stack(parameters), expected, atol=1e-9)

    for side, factor in enumerate([gradient.T @ gradient, gradient @ gradient.T]):
        added = after[f"block.0.sketch.{side}"] - before[f"block.0.sketch.{side}"]
        np.testing.assert_allclose(added, factor @ before[f"block.0.vectors.{side}"], atol=1e-9)


def test_the_vectors_find_the_factors_leading_eigenvectors():
    rng = np.random.default_rng(0)
    mixings = []
    for length in (120, 20):
        rotation, _ = np.linalg.qr(rng.standard_normal((length, length)))
        mixings.append(rotation * 0.6 ** np.arange(length))
    optimizer = Descent([np.ones((20, 120))], 100)
    for _ in range(100):
        optimizer.step([mixings[1] @ rng.standard_normal((20, 120)) @ mixings[0].T], 1.0)
    for side, mixing in enumerate(mixings):
        found = optimizer.state()[f"block.0.vectors.{side}"]
        np.testing.assert_allclose(found.T @ found, np.eye(found.shape[1]), atol=1e-9)
        overlaps = np.sum(found[:, :3] * leading_vectors(mixing @ mixing.T, 3), axis=0)
        assert np.all(abs(overlaps) > 0.9)


def test_a_refresh_keeps_the_momentum_of_the_parameters():
    parameters = draw(0, [(70, 80)])
    optimizer = Descent(parameters, 1000)
    run(optimizer, parameters, range(15))
    [block] = optimizer._blocks

    def momentum():
        return frame(block.bases[1].vectors) @ block.mean @ frame(block.bases[0].vectors).T

    before = momentum()
    block.refresh()
    np.testing.assert_allclose(momentum(), before, atol=1e-10)


@pytest.mark.parametrize("scale", [2.0**20, 2.0**-40])
def test_the_scale_of_the_loss_changes_nothing(scale):
    results = []
    for factor in (1.0, scale):
        parameters = [value.astype(np.float32) for value in draw(0)]
        optimizer = Descent(parameters, 30)
        for step in range(30):
            gradients, loss = bowl(parameters, step)
            optimizer.step([np.asarray(factor * value, np.float32) for value in gradients], factor * loss)
        results.append(flat(parameters))
    np.testing.assert_array_equal(*results)


def test_rotating_a_layers_units_and_inputs_rotates_its_steps(monkeypatch):
    monkeypatch.setattr(basis, "_ANCHOR", 0)  # It breaks ties by fixed vectors, which do not rotate.
    left, right = (np.linalg.qr(matrix)[0] for matrix in draw(5, [(6, 6), (6, 6)]))
    [plain] = draw(0, [(6, 6)])
    rotated = left @ plain @ right
    optimizers = [Descent([plain], 40), Descent([rotated], 40)]
    for step in range(40):
        [gradient], loss = bowl([plain], step)
        optimizers[0].step([gradient], loss)
        optimizers[1].step([left @ gradient @ right], loss)
    np.testing.assert_allclose(rotated, left @ plain @ right, atol=1e-6)


# Libraries, layouts and precisions


def steps_in(convert, back=to_host, count=25):
    """Return the parameters after steps on another library's arrays."""
    parameters = [convert(value) for value in draw(0)]
    optimizer = Descent(parameters, count)
    for step in range(count):
        gradients, loss = bowl([back(value) for value in parameters], step)
        assert optimizer.step([convert(value) for value in gradients], loss)
    return flat([back(value) for value in parameters])


def test_a_device_takes_the_hosts_steps(xp):
    np.testing.assert_allclose(steps_in(xp.asarray), steps_in(np.array), atol=1e-4)


def test_a_device_is_waited_for_once_a_step(standin):
    optimizer = Descent([standin.asarray(value) for value in draw(0)], 30)
    waits = []
    for step in range(22):
        gradients = [standin.asarray(value) for value in draw(step)]
        before = STATE.waits
        optimizer.step(gradients, 1.0)
        waits.append(STATE.waits - before)
    assert set(waits[1:]) == {1}


@pytest.mark.parametrize("by_kernel", [True, False])
def test_pytorch_takes_numpys_steps_in_any_layout(by_kernel, monkeypatch):
    torch = pytest.importorskip("torch")
    expected = steps_in(np.array)
    arrays_for = descent.arrays_for

    def as_on_a_gpu(parameters):
        arrays = arrays_for(parameters)
        arrays.on_host = by_kernel
        return arrays

    def convert(value):
        tensor = torch.tensor(value)
        if tensor.ndim == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor.requires_grad_()

    monkeypatch.setattr(descent, "arrays_for", as_on_a_gpu)
    np.testing.assert_allclose(steps_in(convert, lambda tensor: tensor.detach().numpy()), expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_adds_up_steps_below_its_rounding(precision):
    torch = pytest.importorskip("torch")
    half = [torch.ones(3, 3, dtype=getattr(torch, precision)), torch.ones(2)]
    single = [torch.ones(3, 3), torch.ones(2)]
    for parameters in (half, single):
        optimizer = Descent(parameters, 200, rate=0.001)
        for _ in range(200):
            optimizer.step([torch.eye(3, dtype=parameters[0].dtype), torch.ones(2)], 1.0)
    assert half[0][0, 0] < 1
    assert torch.equal(half[0], single[0].to(half[0].dtype))


def test_frozen_parameters_and_the_gradients_are_left_alone():
    parameters = draw(0)
    optimizer = Descent(parameters, 30)
    factors = [1.0] * len(SHAPES)
    factors[2] = 0.0
    for step in range(30):
        gradients, loss = bowl(parameters, step)
        kept = flat(gradients)
        optimizer.step([None, *gradients[1:5], None, *gradients[6:]], loss, factors)
        np.testing.assert_array_equal(flat(gradients), kept)
    is_unchanged = [np.array_equal(*pair) for pair in zip(parameters, draw(0), strict=True)]
    assert is_unchanged == [True, False, True, False, False, True, False, False, True]


def test_dead_units_leave_no_denormal_numbers():
    parameters = [value.astype(np.float32) for value in draw(0, [(70, 5), (9,)])]
    optimizer = Descent(parameters, 30)
    for step in range(300):
        gradients = [value.astype(np.float32) for value in draw(step, [(70, 5), (9,)])]
        for gradient in gradients:
            gradient[3:] *= step < 3
        optimizer.step(gradients, 1.0)
    values = abs(flat(optimizer.state().values()))
    assert values[values > 0].min() >= np.finfo(np.float32).tiny


def test_the_state_of_a_long_side_is_linear_in_its_length():
    state = Descent([np.ones((20_000, 3), np.float32)], 10).state()
    assert max(array.size for array in state.values()) == 20_000 * basis.KEPT_VECTORS


# The state


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("stop", [0, 13, 16])
def test_resuming_is_exact_even_through_a_divergence(dtype, stop):
    def advance(optimizer, parameters, steps):
        for step in steps:
            gradients, loss = bowl(parameters, step)
            optimizer.step(gradients, np.nan if step in (13, 15) else loss)

    whole = [value.astype(dtype) for value in draw(0)]
    first = Descent(whole, 30)
    advance(first, whole, range(stop))
    saved = safetensors.numpy.save(first.state())
    resumed = [value.copy() for value in whole]
    advance(first, whole, range(stop, 30))

    second = Descent(resumed, 30)
    second.load_state(safetensors.numpy.load(saved))
    advance(second, resumed, range(stop, 30))
    np.testing.assert_array_equal(flat(resumed), flat(whole))


def test_what_does_not_fit_is_refused():
    optimizer = Descent([np.ones((2, 3))], 5)
    with pytest.raises(FormatError, match="other parameters"):
        optimizer.load_state(Descent([np.ones((3, 2))], 5).state())
    with pytest.raises(FormatError, match="version"):
        optimizer.load_state(optimizer.state() | {"version": np.array([99])})
    with pytest.raises(InputError, match="shape"):
        optimizer.step([np.ones(3)], 1.0)
    with pytest.raises(InputError, match="2 gradients"):
        optimizer.step([None, None], 1.0)
    with pytest.raises(InputError, match="negative"):
        optimizer.step([None], 1.0, [-1])
    for parameters in ([], [np.ones(2, int)], [np.ones(2, complex)], [1.0], [np.full(2, np.nan)]):
        with pytest.raises(InputError, match="parameter"):
            Descent(parameters, 5)


# The guard

SMALL = [(4, 5), (4,), (3,)]


def spoiled(parameters, step, gradient_factor, loss_factor):
    gradients, loss = bowl(parameters, step)
    return [gradient_factor * gradient for gradient in gradients], loss_factor * loss


def distance(parameters):
    return np.linalg.norm(flat(parameters) - flat(draw(1, SMALL)))


@functools.cache
def undisturbed_distance():
    parameters = draw(0, SMALL)
    run(Descent(parameters, 300), parameters, range(300))
    assert distance(parameters) < distance(draw(0, SMALL)) / 10
    return distance(parameters)


@pytest.mark.parametrize(
    ("factors", "verdicts"),
    [((np.nan, 1), [False]), ((1, np.inf), [False]), ((1e6, 1), [True, False]), ((1, 1e6), [True, False])],
)
def test_a_divergence_goes_back_to_the_restore_point(factors, verdicts):
    parameters = draw(0, SMALL)
    optimizer = Descent(parameters, 300)
    history = []
    for step in range(50):
        history.append((flat(parameters), optimizer.state()["block.0.mean_square"]))
        run(optimizer, parameters, [step])
    assert [optimizer.step(*spoiled(parameters, 50, *factors)) for _ in verdicts] == verdicts
    assert optimizer.sound_steps == 40
    np.testing.assert_array_equal(flat(parameters), history[39][0])
    np.testing.assert_array_equal(optimizer.state()["block.0.mean_square"], history[39][1])
    assert all(run(optimizer, parameters, range(52, 300)))
    assert distance(parameters) < 1.5 * undisturbed_distance()


@pytest.mark.parametrize("outlier", [0, 1, 2, 40, 298, 299])
def test_one_outlying_batch_does_no_lasting_harm(outlier):
    parameters = draw(0, SMALL)
    optimizer = Descent(parameters, 300)
    run(optimizer, parameters, range(outlier))
    was_taken = optimizer.step(*spoiled(parameters, outlier, 1e6, 1e12))
    assert was_taken == (outlier < 299)
    assert all(run(optimizer, parameters, range(outlier + 1, 300)))
    assert distance(parameters) < 1.5 * undisturbed_distance()


def test_a_lasting_change_in_the_data_is_accepted():
    parameters = draw(0, SMALL)
    optimizer = Descent(parameters, 300)
    run(optimizer, parameters, range(30))
    verdicts = [optimizer.step(*spoiled(parameters, step, 1e4, 1e4)) for step in range(30, 300)]
    assert verdicts.count(False) == 1
    assert distance(parameters) < 1.5 * undisturbed_distance()


def test_a_rate_that_is_far_too_large_is_cut_back():
    parameters = draw(0, SMALL)
    optimizer = Descent(parameters, 600, rate=3000)
    assert not all(run(optimizer, parameters, range(600)))
    assert distance(parameters) < distance(draw(0, SMALL))


@pytest.mark.parametrize("period", [1, 7])
def test_a_run_that_gets_nowhere_ends_in_an_error(period):
    parameters = draw(0, SMALL)
    optimizer = Descent(parameters, 300)

    def train():
        for step in range(1, 300):
            optimizer.step(*spoiled(parameters, step, 1, 1 if step % period else np.nan))

    with pytest.raises(ConvergenceError, match="not finite at step"):
        train()
    assert np.isfinite(flat(parameters)).all()


# The defaults


def regression(target_scale=1.0, start_scale=0.2, steps=600, planned=True, report=lambda loss: loss):
    """Return a linear regression's squared error over that of its exact solution."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((2000, 10)) + rng.standard_normal((2000, 1))
    targets = target_scale * (inputs @ rng.standard_normal(10) + 1 + 0.1 * rng.standard_normal(2000))
    weight = start_scale * rng.standard_normal((1, 10))
    bias = np.zeros(1)
    optimizer = Descent([weight, bias], steps if planned else None)
    for _ in range(steps):
        rows = rng.integers(2000, size=64)
        errors = inputs[rows] @ weight[0] + bias - targets[rows]
        gradients = [errors[None] @ inputs[rows] / 64, errors.mean(keepdims=True)]
        optimizer.step(gradients, report(np.mean(errors**2) / 2))
    least = np.linalg.lstsq(np.column_stack([inputs, np.ones(2000)]), targets)[1][0]
    return np.sum((inputs @ weight[0] + bias - targets) ** 2) / least


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"target_scale": 1e3},
        {"target_scale": 1e-3},
        {"start_scale": 0},
        {"start_scale": 1e-5},
        {"report": lambda loss: loss - 0.1},
        {"report": lambda loss: loss - 1000},
        {"report": lambda loss: None},
        pytest.param({"steps": 50_000}, marks=pytest.mark.slow),
    ],
)
def test_a_linear_regression_ends_near_its_exact_solution(case):
    assert regression(**case) < 1.05


def test_a_run_without_an_end_gets_within_its_noise():
    assert regression(planned=False) < 3


def test_a_model_that_has_nothing_to_gain_stays_near_its_start():
    parameters = draw(1, SMALL)
    optimizer = Descent(parameters, 200)
    farthest = 0
    for step in range(200):
        run(optimizer, parameters, [step])
        farthest = max(farthest, distance(parameters))
    assert farthest < 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((60_000, 4), 256), ((60_000, 2), 128), ((40_000, 5, 64), 16), ((500, 30), 16), ((5, 1), 5)],
)
def test_the_default_batch_size(arguments, expected):
    assert default_batch_size(*arguments) == expected
