"""The peak memory of training, which a run checks before it starts."""

from sae.devices import select_device
from sae.kernels.reference import MAX_TEMPORARY_ELEMENTS
from sae.training.config import TrainingPlan
from sae.training.step_runner import MAX_PAIR_COUNT
from sae.training.trainer import SAMPLE_ROW_COUNT

RUNTIME_BYTES = 450_000_000  # torch and the compiled kernels, or a CUDA context
STATE_MATRIX_COUNT = 4  # two weights, and their moments and copies in low precision or their moments in fp32
LATENT_BYTES = 160  # the biases, thresholds and counters, with their moments and temporaries
PAIR_BYTES = 64
BATCH_COPY_COUNT = 8
SAMPLE_COPY_COUNT = 5


def estimate_training_bytes(plan: TrainingPlan, world_size: int) -> tuple[int, str]:
    """The peak bytes on each rank's device, without a language model or the data, and the job's description."""
    matrix_bytes = 4 * plan.width * plan.d
    state_bytes = _estimate_state_bytes(plan) // world_size
    pair_count = min(int(plan.batch_size * min(plan.config.l0, plan.width)), MAX_PAIR_COUNT)
    batch_bytes = BATCH_COPY_COUNT * 4 * plan.batch_size * plan.d + PAIR_BYTES * pair_count

    device_type = select_device(plan.config.device).type
    step_bytes = batch_bytes + _estimate_kernel_bytes(plan, device_type, plan.width // world_size)
    if device_type == "cuda":  # initialization and saving use the host's memory
        temporary_bytes = step_bytes
    else:
        initialization_bytes = matrix_bytes + SAMPLE_COPY_COUNT * _estimate_sample_bytes(plan)
        # The exported dictionary and its file's contents; with several ranks, also the gathered state.
        saving_bytes = (4 if world_size == 1 else 10) * matrix_bytes
        temporary_bytes = max(initialization_bytes, step_bytes + saving_bytes)

    job = f"a dictionary of width {plan.width:,}"
    if batch_bytes > state_bytes / 10:
        job += f", in batches of {plan.batch_size:,} rows,"
    return RUNTIME_BYTES + state_bytes + temporary_bytes, job


def estimate_idle_bytes(plan: TrainingPlan) -> int:
    """A trainer's state, and the rows that wait for it: first its initial sample, then its latest batches."""
    return _estimate_state_bytes(plan) + _estimate_sample_bytes(plan)


def _estimate_state_bytes(plan: TrainingPlan) -> int:
    return (STATE_MATRIX_COUNT * 4 * plan.d + LATENT_BYTES) * plan.width


def _estimate_sample_bytes(plan: TrainingPlan) -> int:
    return 4 * plan.d * min(SAMPLE_ROW_COUNT, plan.step_count * plan.batch_size)


def _estimate_kernel_bytes(plan: TrainingPlan, device_type: str, latent_count: int) -> int:
    """The kernels' own buffers, for a shard of `latent_count` latents."""
    product_count = plan.batch_size * latent_count
    if plan.config.kernels == "plain" or device_type not in ("cpu", "cuda"):
        # Dense pre-activations, and a gradient with Adam's two temporaries.
        return 2 * 4 * min(product_count, MAX_TEMPORARY_ELEMENTS) + 3 * 4 * latent_count * plan.d
    if device_type == "cuda":
        return product_count // 8  # the screen's bitmask

    from sae.kernels.cpu.products import select_fastest_method

    # The minimum tile of products, where the screen stores them.
    if plan.config.precision == "fp32" or select_fastest_method() in ("amx", "fp32"):
        return 4 * 288 * latent_count
    return 4 * 96 * latent_count if plan.config.arch == "topk" else 0
