"""``gnopt.torch.Optimizer`` in PyTorch's own loop."""

import copy
import io
import math

import pytest

import gnopt

torch = pytest.importorskip("torch")
nn = torch.nn

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, :1] * X[:, 1:2]).tanh()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 1))


def loss_of(model):
    return (model(X.to(model[0].weight.dtype)) - Y).square().mean()


def take(steps, model, optimizer, style="loss"):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    for _ in range(steps):
        if style == "closure":
            assert optimizer.step(closure).ndim == 0
        elif style == "loss":
            optimizer.step(loss=closure())
        else:
            closure()
            optimizer.step()


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [60, 40, None])
@pytest.mark.parametrize("style", ["plain", "loss", "closure"])
def test_it_learns_within_its_steps_beyond_them_and_without_any(style, steps):
    model = network()
    take(60, model, gnopt.torch.Optimizer(model.parameters(), steps), style)
    assert loss_of(model) < Y.var() / 2  # No linear model comes near that.


def test_its_steps_are_those_of_train():
    model = network().double()
    run = gnopt.train(model, [(X, Y)], nn.MSELoss(), epochs=10, weight_decay=0.01)
    take(10, model, gnopt.torch.Optimizer(model.parameters(), 10, weight_decay=0.01))
    torch.testing.assert_close(model.state_dict(), run.network.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("cut", [0, 3, 13])
def test_a_saved_state_resumes_to_the_bit(cut, dtype):
    model = network().to(dtype)
    optimizer = gnopt.torch.Optimizer(model.parameters(), 30, lr=0.5)
    take(cut, model, optimizer)
    resumed = copy.deepcopy(model)
    copied, of_copy = copy.deepcopy((model, optimizer))
    state = optimizer.state_dict()
    take(30 - cut, model, optimizer)

    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    new = gnopt.torch.Optimizer(resumed.parameters())
    new.load_state_dict(torch.load(file, weights_only=True))
    for twin, its_optimizer in [(resumed, new), (copied, of_copy)]:
        take(30 - cut, twin, its_optimizer)
        assert_same(twin, model)


def test_lr_multiplies_each_groups_step_and_follows_a_scheduler():
    changes = []
    for factor in (1.0, 0.25, 0.0):
        model = network().double()
        start = copy.deepcopy(model)
        groups = [{"params": [model[0].weight]}, {"params": list(model.parameters())[1:]}]
        optimizer = gnopt.torch.Optimizer(groups, 100)
        torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _, factor=factor: factor, lambda _: 1.0])
        take(1, model, optimizer, "plain")
        changes.append((model[0].weight - start[0].weight, model[0].bias - start[0].bias))
    assert changes[0][0].any()
    torch.testing.assert_close(changes[1][0], changes[0][0] / 4)
    assert not changes[2][0].any()
    torch.testing.assert_close(changes[2][1], changes[0][1])


def test_added_unfrozen_and_moved_parameters_are_trained():
    model = network()
    model[1].requires_grad_(False)
    optimizer = gnopt.torch.Optimizer(model[1:].parameters(), 20)
    take(3, model, optimizer)
    assert_same(model[:2], network()[:2])
    optimizer.add_param_group({"params": model[0].parameters()})
    model[1].requires_grad_(True)
    model[3].weight.data = model[3].weight.data.clone()
    before = copy.deepcopy(model)
    take(3, model, optimizer)
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("factor", [math.nan, math.inf, 1e12])
def test_a_wild_gradient_does_no_harm_without_the_loss(factor):
    model = network()
    start = loss_of(model)
    optimizer = gnopt.torch.Optimizer(model.parameters(), 100)
    take(20, model, optimizer, "plain")
    for parameter in model.parameters():
        parameter.grad *= factor
    optimizer.step()
    take(79, model, optimizer, "plain")
    assert loss_of(model) < 0.2 * start


def test_a_grad_scaler_changes_nothing():
    plain = network()
    take(5, plain, gnopt.torch.Optimizer(plain.parameters(), 5))
    model = network()
    optimizer = gnopt.torch.Optimizer(model.parameters(), 5)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(5):
        optimizer.zero_grad()
        loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer, loss=loss)
        scaler.update()
    assert_same(model, plain)


def test_foreign_states_and_bad_arguments_are_refused():
    model = network()
    optimizer = gnopt.torch.Optimizer(model.parameters(), 5)
    with pytest.raises(gnopt.FormatError, match="not that of"):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    state = optimizer.state_dict()
    with pytest.raises(gnopt.InputError, match="other shapes"):
        gnopt.torch.Optimizer(model[0].parameters()).load_state_dict(state)
    state["gnopt"]["version"] = 99
    with pytest.raises(gnopt.FormatError, match="version 99"):
        optimizer.load_state_dict(state)
    with pytest.raises(gnopt.InputError, match="loss="):
        optimizer.step(loss_of(model))
    for options in ({"steps": 0}, {"lr": -1}, {"weight_decay": math.nan}):
        with pytest.raises(gnopt.InputError, match=next(iter(options))):
            gnopt.torch.Optimizer(model.parameters(), **options)
