import numpy as np
import pytest
import torch

from trainer.config import TrainingConfig
from trainer.step.optimizers import make_optimizer, schedule


def test_the_rate_stays_at_its_peak_until_its_share_of_the_steps_is_left():
    rate = schedule(TrainingConfig(steps=9, warmup_steps=1, learning_rate=1, decay="linear", decay_share=0.5))
    assert [float(rate(step)) for step in range(9)] == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


def test_adam_with_other_betas_steps_as_pytorchs_does():
    optimizer = make_optimizer(TrainingConfig(steps=5, learning_rate=0.1, beta1=0.5, beta2=0.8))
    ours, theirs = {"w": np.zeros(3, np.float32)}, torch.zeros(3, requires_grad=True)
    state, reference = optimizer.init(ours), torch.optim.Adam([theirs], lr=0.1, betas=(0.5, 0.8))
    for gradient in np.random.default_rng(0).standard_normal((5, 3), np.float32):
        updates, state = optimizer.update({"w": gradient}, state, ours)
        ours = {"w": ours["w"] + updates["w"]}
        theirs.grad = torch.tensor(gradient)
        reference.step()
    np.testing.assert_allclose(ours["w"], theirs.detach(), atol=1e-6)


def test_tensor_adam_steps_as_a_plain_loop_does():
    settings = {"optimizer": "tensor_adam", "learning_rate": 0.1, "beta1": 0.5, "beta2": 0.8}
    optimizer, rng = make_optimizer(TrainingConfig(steps=5, **settings)), np.random.default_rng(0)
    history = {"large": 30 * rng.standard_normal((5, 2, 3)), "small": 0.01 * rng.standard_normal((5, 4))}
    weights = {name: np.zeros(gradients.shape[1:], np.float32) for name, gradients in history.items()}
    state = optimizer.init(weights)
    for step in range(5):
        updates, state = optimizer.update({name: history[name][step] for name in history}, state, weights)
        ages = np.arange(step, -1, -1)
        for name, gradients in history.items():
            mean = np.average(gradients[: step + 1], axis=0, weights=0.5**ages)
            square = np.average([np.mean(gradient**2) for gradient in gradients[: step + 1]], weights=0.8**ages)
            np.testing.assert_allclose(updates[name], -0.1 * (mean + gradients[step]) / 2 / square**0.5, rtol=1e-4)
