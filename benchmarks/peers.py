"""The peer trainers, each as a function that takes one step on a batch of scaled rows."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sae import SAE
from sae.training.batch import TrainingBatch
from sae.training.config import DECAY_FRACTION, WARMUP_STEPS, TrainingPlan
from sae.training.scaling import Scaling

StepFunction = Callable[[Tensor], object]


def create_saelens_trainer(
    plan: TrainingPlan, learning_rate: float, device: str, coefficient: float = 1.0, autocast: bool = True
) -> Any:
    """SAELens's trainer for the plan's architecture, with our warm-up and decay."""
    import sae_lens
    from sae_lens.config import SAETrainerConfig

    k = round(plan.config.l0)
    width = plan.width
    # Anthropic's form of JumpReLU. With the L0 penalty instead, 97% of the latents die in a short run.
    jumprelu_settings = {
        "jumprelu_sparsity_loss_mode": "tanh",
        "jumprelu_init_threshold": 0.1,
        "jumprelu_bandwidth": 2.0,
        "jumprelu_ste_to_input": True,
        "pre_act_loss_coefficient": 3e-6,
        "l0_warm_up_steps": plan.step_count // 5,
    }
    architectures: dict[str, tuple[str, dict[str, Any]]] = {
        "l1": ("Standard", {"l1_coefficient": coefficient}),
        "topk": ("TopK", {"k": k}),
        "batchtopk": ("BatchTopK", {"k": k}),
        "jumprelu": ("JumpReLU", {"l0_coefficient": coefficient, **jumprelu_settings}),
        "matryoshka": ("MatryoshkaBatchTopK", {"k": k, "matryoshka_widths": [width // 16, width // 4, width]}),
    }
    class_prefix, settings = architectures[plan.config.arch]
    torch.manual_seed(plan.config.seed)
    config_class = getattr(sae_lens, f"{class_prefix}TrainingSAEConfig")
    sae_class = getattr(sae_lens, f"{class_prefix}TrainingSAE")
    sae = sae_class(config_class(d_in=plan.d, d_sae=width, device=device, **settings))
    trainer_config = SAETrainerConfig(
        total_training_samples=plan.step_count * plan.batch_size,
        train_batch_size_samples=plan.batch_size,
        lr=learning_rate,
        lr_end=0.0,
        lr_warm_up_steps=WARMUP_STEPS,
        lr_decay_steps=int(DECAY_FRACTION * plan.step_count),
        device=device,
        autocast=autocast,
        dead_feature_window=100_000 // plan.batch_size,
    )
    return sae_lens.SAETrainer(trainer_config, sae, iter(()))


def create_saelens_step(trainer: Any, compiled: bool = False) -> StepFunction:
    if compiled:  # as SAELens's runner does for `compile_sae`
        trainer.sae.training_forward_pass = torch.compile(trainer.sae.training_forward_pass)

    def train_batch(batch: Tensor) -> None:
        trainer.step(batch)
        trainer.n_training_steps += 1

    return train_batch


def scale_rows(scaling: Scaling, rows: Tensor) -> Tensor:
    """Raw rows [n, d] in the units that our trainer uses."""
    scaled_batch, _ = scaling.scale_batch(TrainingBatch.from_rows(rows, rows.shape[1]))
    return scaled_batch.inputs


def export_saelens_dictionary(trainer: Any, scaling: Scaling) -> SAE:
    """The frozen dictionary for raw rows, of a trainer that was given `scale_rows(scaling, rows)`."""
    scale = float(scaling.scale[0])
    with tempfile.TemporaryDirectory() as directory:
        trainer.sae.save_inference_model(directory)
        sae = SAE.load(directory).requires_grad_(False)
    sae.W_enc.mul_(scale)
    sae.W_dec.div_(scale)
    sae.b_dec.div_(scale).add_(scaling.mean)
    return sae


def create_sparsify_step(plan: TrainingPlan, device: str) -> StepFunction:
    """The body of sparsify's loop for TopK, with fused Adam."""
    if device == "cpu":
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    from sparsify import SparseCoder, SparseCoderConfig

    coder = SparseCoder(plan.d, SparseCoderConfig(num_latents=plan.width, k=round(plan.config.l0)), device)
    optimizer = torch.optim.Adam(coder.parameters(), 1e-3, fused=True)

    def train_batch(batch: Tensor) -> None:
        coder.set_decoder_norm_to_unit_norm()
        with torch.autocast(batch.device.type, torch.bfloat16):
            coder(batch).fvu.backward()
        coder.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()

    return train_batch


def create_dense_step(plan: TrainingPlan, device: str) -> StepFunction:
    """A minimal dense L1 step: bf16 autocast, compiled, with fused Adam."""
    shapes = [(plan.width, plan.d), (plan.width,), (plan.width, plan.d), (plan.d,)]
    parameters = [(torch.randn(shape, device=device) / 50).requires_grad_() for shape in shapes]
    encoder, b_enc, decoder, b_dec = parameters
    optimizer = torch.optim.Adam(parameters, 1e-3, fused=True)

    @torch.compile
    def compute_loss(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            codes = torch.nn.functional.linear(x, encoder, b_enc).relu()
            errors = codes @ decoder + b_dec - x
        penalty = (codes.sum(0, dtype=torch.float32) * decoder.norm(dim=1)).sum()
        return (errors.square().sum() + penalty) / len(x)

    def train_batch(batch: Tensor) -> None:
        compute_loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return train_batch
