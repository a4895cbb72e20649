"""The architectures. Each is a rule that selects codes, and a penalty on them.

The loss of a token is |reconstruction - target|^2 + penalty. Gradients here are those of half that loss.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sae import distributed
from sae.kernels.reference import Kernels
from sae.kernels.types import LatentGroups, Pairs
from sae.training.config import TrainingPlan
from sae.training.state import TrainingState

LOG_PENALTY_SCALE = 2.0
NO_PENALTY_FRACTION = 0.3  # of the steps, at the end of the run
JUMP_BANDWIDTH = 1.0  # of the rectangular kernel that estimates the step function's derivative
ADAPTIVE_BANDWIDTH_L0_RATIO = 1 / 16  # to d; above it, useful codes can be smaller than JUMP_BANDWIDTH
HIGH_L0_RATIO = 0.5  # to d; above it, too few pre-activations may be positive to reach the target
BIAS_GAIN = 0.05  # per step and unit of log(target / L0)
NEGLIGIBLE_COEFFICIENT = 0.02  # a lower one adds few codes


class Rule:
    """The base rule: codes are the pre-activations above the floor, with no penalty."""

    k: int | None = None
    """The maximum number of codes per token."""
    prefix_widths: Tensor | None = None
    """The widths of nested, smaller dictionaries that must each reconstruct the target too."""
    has_jump = True
    """Whether a code starts at a threshold instead of 0."""

    def __init__(self, plan: TrainingPlan, state: TrainingState):
        self.plan = plan
        self.state = state
        self._has_high_l0 = plan.recipe_version > 1 and plan.config.l0 > HIGH_L0_RATIO * plan.d

    def compute_floor(self) -> Tensor:
        """[latents]: pairs at or below this value get neither a code nor a gradient."""
        return self.state.threshold

    def select_pairs(self, pairs: Pairs, kernels: Kernels) -> Pairs:
        """Zero the pre-activation of each further pair that gets neither a code nor a gradient."""
        return pairs

    def compute_codes(self, pairs: Pairs) -> Tensor:
        return pairs.pre_activations

    def compute_penalty(self, codes: Tensor) -> Tensor:
        """The penalty, summed over the batch."""
        return codes.new_zeros(())

    def compute_gradients(self, pairs: Pairs, codes: Tensor, code_gradients: Tensor) -> dict[str, Tensor]:
        """Each pair's gradient for its latent's parameters, given the squared error's gradient for its code.

        The gradient for `b_enc` is that of the pre-activation, so it also updates the encoder.
        """
        return {"b_enc": code_gradients}

    def find_inactive_latents(self, groups: LatentGroups, codes: Tensor, kernels: Kernels) -> Tensor:
        """[latents] bool: those without a code in the batch."""
        return groups.offsets[1:] == groups.offsets[:-1]

    def update_l0_controller(self, codes: Tensor, token_count: int) -> None:
        """Move the L0 towards its target, given the batch's codes."""
        if self._has_high_l0:
            self._raise_biases(self._compute_l0_error(codes, token_count))

    def select_phase(self, step: int) -> "Rule":
        """The rule that applies at `step`."""
        return self

    def export_selection(self, threshold: Tensor) -> dict[str, Any]:
        """The `threshold` or `k` argument of the trained `SAE`, given the whole dictionary's thresholds."""
        return {"threshold": threshold}

    def _compute_l0_error(self, codes: Tensor, token_count: int) -> Tensor:
        """log(L0 / target), clamped to [-1, 1]."""
        active_count = distributed.all_reduce_sum((codes != 0).sum(dtype=torch.float32))
        return (active_count / (token_count * self.plan.config.l0)).log_().clamp_(-1, 1)

    def _raise_biases(self, l0_error: Tensor) -> None:
        """Make more pre-activations positive while the L0 is below its target."""
        self.state.b_enc.sub_(l0_error.clamp_max(0), alpha=BIAS_GAIN)


class PenalizedRule(Rule):
    """A PI controller on the logarithm of the penalty's coefficient holds L0 at its target."""

    proportional_gain = 0.5
    integral_gain = 0.02

    def update_l0_controller(self, codes: Tensor, token_count: int) -> None:
        if self.plan.config.l1 is not None:
            return
        error = self._compute_l0_error(codes, token_count)
        min_integral = -12.0
        if self._has_high_l0:
            self._raise_biases(error * (self.state.coefficient < NEGLIGIBLE_COEFFICIENT))
            min_integral = math.log(NEGLIGIBLE_COEFFICIENT / 2)  # prevents windup while the biases rise
        integral = self.state.controller_integral.add_(error, alpha=self.integral_gain).clamp_(min_integral, 12)
        torch.exp(integral.add(error, alpha=self.proportional_gain), out=self.state.coefficient)


class L1(PenalizedRule):
    has_jump = False

    def compute_penalty(self, codes: Tensor) -> Tensor:
        return self.state.coefficient * codes.sum()

    def compute_gradients(self, pairs: Pairs, codes: Tensor, code_gradients: Tensor) -> dict[str, Tensor]:
        return {"b_enc": code_gradients.add(self.state.coefficient, alpha=0.5)}

    def export_selection(self, threshold: Tensor) -> dict[str, Any]:
        return {}


class ReweightedL1(PenalizedRule):
    """The penalty's slope at a code f is coefficient / (1 + f / LOG_PENALTY_SCALE), so large codes shrink less.

    The coefficient is also a hard threshold: pre-activations up to it give no code, and the others are unchanged.
    """

    proportional_gain = 0.0  # L0 responds to a threshold immediately, so a proportional term would oscillate
    integral_gain = 0.1

    def compute_floor(self) -> Tensor:
        return self.state.threshold.copy_(self.state.coefficient)

    def compute_penalty(self, codes: Tensor) -> Tensor:
        return self.state.coefficient * LOG_PENALTY_SCALE * (codes / LOG_PENALTY_SCALE).log1p().sum()

    def compute_gradients(self, pairs: Pairs, codes: Tensor, code_gradients: Tensor) -> dict[str, Tensor]:
        denominators = codes + LOG_PENALTY_SCALE
        return {"b_enc": code_gradients.addcdiv(self.state.coefficient, denominators, value=LOG_PENALTY_SCALE / 2)}

    def select_phase(self, step: int) -> Rule:
        if step >= (1 - NO_PENALTY_FRACTION) * self.plan.step_count:
            return NoPenaltyPhase(self.plan, self.state)
        return self

    def export_selection(self, threshold: Tensor) -> dict[str, Any]:
        return {"threshold": torch.full_like(threshold, float(self.state.coefficient))}


class NoPenaltyPhase(ReweightedL1):
    """Only the threshold controls L0, which undoes the penalty's shrinkage of the codes."""

    compute_penalty = Rule.compute_penalty
    compute_gradients = Rule.compute_gradients
    select_phase = Rule.select_phase


class JumpReLU(PenalizedRule):
    """The penalty counts codes. Its gradient, and the jump's, come from the pairs near the threshold."""

    def __init__(self, plan: TrainingPlan, state: TrainingState):
        super().__init__(plan, state)
        self._half_bandwidth = torch.full_like(state.coefficient, JUMP_BANDWIDTH / 2)
        self._has_adaptive_bandwidth = plan.recipe_version > 1 and plan.config.l0 > ADAPTIVE_BANDWIDTH_L0_RATIO * plan.d

    def compute_floor(self) -> Tensor:
        if self._has_adaptive_bandwidth:
            self._adapt_bandwidth()
        return self.state.threshold.clamp_(min=self._half_bandwidth) - self._half_bandwidth

    def compute_codes(self, pairs: Pairs) -> Tensor:
        return pairs.pre_activations * (pairs.pre_activations > self.state.threshold[pairs.latents])

    def compute_penalty(self, codes: Tensor) -> Tensor:
        return self.state.coefficient * codes.count_nonzero()

    def compute_gradients(self, pairs: Pairs, codes: Tensor, code_gradients: Tensor) -> dict[str, Tensor]:
        thresholds = self.state.threshold[pairs.latents]
        is_near_threshold = pairs.pre_activations < thresholds + self._half_bandwidth
        jump_gradients = (code_gradients * thresholds).add_(self.state.coefficient, alpha=0.5)
        jump_gradients.mul_(is_near_threshold).div_(2 * self._half_bandwidth)
        return {"b_enc": jump_gradients.addcmul(code_gradients, codes > 0), "threshold": -jump_gradients}

    def find_inactive_latents(self, groups: LatentGroups, codes: Tensor, kernels: Kernels) -> Tensor:
        if self.plan.recipe_version == 1:
            return super().find_inactive_latents(groups, codes, kernels)
        return kernels.sum_by_latent(groups, codes) == 0  # `groups` also holds pairs just below the threshold

    def _adapt_bandwidth(self) -> None:
        """Lower the bandwidth and the thresholds towards sqrt(coefficient), above which a code reduces the loss."""
        state = self.state
        half_bandwidth = torch.sqrt(state.coefficient, out=self._half_bandwidth).clamp_(max=JUMP_BANDWIDTH / 2)
        # A narrow kernel lets a threshold and its bias drift upwards together. At the full bandwidth there is no limit.
        max_threshold = half_bandwidth / (1 - 2 * half_bandwidth / JUMP_BANDWIDTH)
        excess = (state.threshold - max_threshold).clamp_(min=0)
        state.threshold.sub_(excess)
        state.b_enc.sub_(excess)


class TopK(Rule):
    """Each token keeps its k largest positive pre-activations."""

    k: int

    def __init__(self, plan: TrainingPlan, state: TrainingState):
        super().__init__(plan, state)
        self.k = int(plan.config.l0)
        self._zero_floor = torch.zeros_like(state.threshold)

    def compute_floor(self) -> Tensor:
        return self._zero_floor

    def select_pairs(self, pairs: Pairs, kernels: Kernels) -> Pairs:
        values = pairs.pre_activations
        positions = kernels.rank_candidates(pairs)
        is_selected = positions < self.k
        if distributed.get_world_size() > 1:
            # Row k receives the writes of the unselected pairs.
            local_top = values.new_zeros(self.k + 1, len(pairs.offsets) - 1)
            local_top[torch.where(is_selected & (values > 0), positions, self.k), pairs.rows] = values
            all_top = distributed.all_gather_rows(local_top[: self.k], same_shape=True)
            cutoffs = all_top.topk(self.k, dim=0).values[-1]
            is_selected &= values >= cutoffs[pairs.rows]
        return pairs._replace(pre_activations=values * is_selected)

    def export_selection(self, threshold: Tensor) -> dict[str, Any]:
        return {"k": self.k}


class BatchTopK(Rule):
    """The batch keeps its tokens x l0 largest codes. A running mean of the cutoff is the threshold after training."""

    def compute_floor(self) -> Tensor:
        return 0.85 * self.state.threshold

    def select_pairs(self, pairs: Pairs, kernels: Kernels) -> Pairs:
        values = pairs.pre_activations
        code_count = math.ceil((len(pairs.offsets) - 1) * self.plan.config.l0)
        padded_values = torch.nn.functional.pad(values, (0, max(0, code_count - len(values))))
        top_values = padded_values.topk(code_count, sorted=False).values
        if distributed.get_world_size() > 1:
            top_values = distributed.all_gather_rows(top_values, same_shape=True).topk(code_count, sorted=False).values
        cutoff = top_values.min()
        threshold = self.state.threshold
        # A cutoff of 0 means that too few pairs passed the floor, so the threshold drops to that floor immediately.
        threshold.copy_(torch.where(cutoff > 0, threshold.lerp(cutoff, 0.2), self.compute_floor()))
        return pairs._replace(pre_activations=values * (values >= cutoff))


class Matryoshka(BatchTopK):
    """BatchTopK whose first sixteenth and first quarter of the latents must each reconstruct the target too."""

    def __init__(self, plan: TrainingPlan, state: TrainingState):
        super().__init__(plan, state)
        widths = [plan.width // 16, plan.width // 4]
        self.prefix_widths = torch.tensor(widths, dtype=torch.int32, device=state.threshold.device)


def create_rule(plan: TrainingPlan, state: TrainingState) -> Rule:
    rule_types = {
        "l1": L1 if plan.config.recipe == "plain" else ReweightedL1,
        "topk": TopK,
        "batchtopk": BatchTopK,
        "jumprelu": JumpReLU,
        "matryoshka": Matryoshka,
    }
    return rule_types[plan.config.arch](plan, state)
