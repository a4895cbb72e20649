"""The sparse step's gradients against autograd on the dense loss, written out here as the docs state it."""

import pytest
import torch
from torch.nn.functional import normalize

from sae import TrainConfig
from sae.kernels.cpu import CpuKernels
from sae.kernels.reference import Kernels
from sae.training import rules
from sae.training.batch import TrainingBatch
from sae.training.scaling import Scaling
from sae.training.state import TrainingState
from sae.training.step import ADAM_BETA1, StepValidator, run_step

ROW_COUNT = 24
D = 10
WIDTH = 32
L0 = 3
COEFFICIENT = 0.7
RULE_NAMES = ["plain", "l1", "no_penalty", "topk", "batchtopk", "jumprelu", "matryoshka"]


class StepFunction(torch.autograd.Function):
    """A step function at 0, whose derivative is a rectangular kernel of width JUMP_BANDWIDTH."""

    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return (z > 0).to(z.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < rules.JUMP_BANDWIDTH / 2) / rules.JUMP_BANDWIDTH


def compute_dense_loss(name, weights, inputs, targets):
    pre_activations = inputs @ weights["encoder"].T + weights["b_enc"]
    penalty = 0
    prefixes = [WIDTH]
    if name == "plain":
        codes = pre_activations.relu()
        penalty = COEFFICIENT * codes.sum()
    elif name == "l1":
        codes = pre_activations * (pre_activations > weights["threshold"])
        penalty = COEFFICIENT * rules.LOG_PENALTY_SCALE * torch.log(1 + codes / rules.LOG_PENALTY_SCALE).sum()
    elif name == "no_penalty":
        codes = pre_activations * (pre_activations > weights["threshold"])
    elif name == "jumprelu":
        gate = StepFunction.apply(pre_activations - weights["threshold"])
        codes = pre_activations * gate.detach() + weights["threshold"].detach() * (gate - gate.detach())
        penalty = COEFFICIENT * gate.sum()
    elif name == "topk":
        codes = pre_activations.relu() * (pre_activations >= pre_activations.topk(L0).values[:, -1:])
    else:
        codes = pre_activations * (pre_activations >= pre_activations.flatten().topk(ROW_COUNT * L0).values[-1])
        prefixes = [WIDTH // 16, WIDTH // 4, WIDTH] if name == "matryoshka" else [WIDTH]
    decoder = weights["decoder"] / weights["decoder"].norm(dim=1, keepdim=True)
    errors = [codes[:, :width] @ decoder[:width] + weights["b_dec"] - targets for width in prefixes]
    return sum(error.square().sum() for error in errors) + penalty


def create_rule(name, width, device):
    settings = {"plain": {"recipe": "plain"}, "no_penalty": {}}.get(name, {"arch": name})
    plan = TrainConfig(l0=L0, width=width, batch_size=ROW_COUNT, **settings).create_plan(D)
    rule = rules.create_rule(plan, TrainingState(width, D, device))
    return rule.select_phase(plan.step_count - 1 if name == "no_penalty" else 0)


def run_unscaled_step(rows, rule, kernels):
    """One step with a step size of 0 and the identity scaling."""
    scaling = Scaling(torch.zeros(rows.shape[1]), torch.ones(rows.shape[1])).to(rows.device)
    step_size = torch.zeros((), device=rows.device)
    batch = TrainingBatch.from_rows(rows, D)
    return run_step(batch, step_size, 512, rule, scaling, kernels, StepValidator(rows.device))


@pytest.mark.parametrize("name", RULE_NAMES)
@pytest.mark.parametrize(("backend", "column_count"), [("plain", D), ("cpu", D), ("cpu", 2 * D), ("triton", D)])
def test_gradients_equal_dense_autograd(name, backend, column_count, triton_device):
    device = triton_device if backend == "triton" else torch.device("cpu")
    kernel_types = {"plain": Kernels, "cpu": CpuKernels}
    kernels = (kernel_types.get(backend) or pytest.importorskip("sae.kernels.cuda").CudaKernels)(training=True)
    kernels.error_margin = 6.0
    generator = torch.Generator().manual_seed(1)
    batch, encoder, decoder, bias, b_dec = (
        torch.randn(shape, generator=generator).half().float()
        for shape in [(ROW_COUNT, column_count), (WIDTH, D), (WIDTH, D), (WIDTH,), (D,)]
    )
    threshold = {"plain": 0.0, "l1": COEFFICIENT, "no_penalty": COEFFICIENT, "jumprelu": 1.2 + bias.abs() / 5}.get(
        name, 0.1
    )
    weights = {"encoder": encoder / 2, "decoder": normalize(decoder), "b_enc": bias / 3 - 0.5, "b_dec": b_dec / 3}
    weights["threshold"] = torch.zeros(WIDTH) + threshold
    rule = create_rule(name, WIDTH, device)
    rule.state.load_tensors(weights)
    rule.state.coefficient.fill_(COEFFICIENT)
    output = run_unscaled_step(batch.to(device), rule, kernels)

    weights = {key: value.double().requires_grad_() for key, value in weights.items()}
    loss = compute_dense_loss(name, weights, batch[:, :D].double(), batch[:, -D:].double())
    loss.backward()
    tensors = rule.state.gather_tensors()
    tolerance = 2e-3 if kernels.use_fp16 else 1e-5
    for key, value in weights.items():
        # After one step, Adam's first moment is proportional to the gradient of half the loss.
        actual = 2 * tensors[f"{key}.mean"] / (1 - ADAM_BETA1)
        expected = torch.zeros_like(actual) if value.grad is None else value.grad
        assert (actual - expected).norm() <= tolerance * expected.norm(), key
    if name != "matryoshka":
        rule.state.coefficient.fill_(COEFFICIENT)
        actual_loss = output.errors.square().sum() + rule.compute_penalty(output.codes)
        assert actual_loss.item() == pytest.approx(loss.item(), rel=2e-3)


@pytest.mark.parametrize("name", RULE_NAMES)
@pytest.mark.parametrize("column_count", [D, 2 * D])
def test_the_step_on_triton_has_no_host_synchronization(name, column_count, monkeypatch):
    """Meta tensors hold no values, so reading one, or a shape that depends on one, raises."""
    kernels = pytest.importorskip("sae.kernels.cuda").CudaKernels(training=True)
    launches = []
    monkeypatch.setattr(
        "triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *args, **_: launches.append(args)
    )
    device = torch.device("meta")
    run_unscaled_step(
        torch.zeros(ROW_COUNT, column_count, device=device), create_rule(name, 8 * WIDTH, device), kernels
    )
    tensors = [arg for args in launches for arg in args if isinstance(arg, torch.Tensor)]
    assert tensors and all(tensor.is_meta and tensor.is_contiguous() for tensor in tensors)
