"""SAELens's multi-dictionary runner on every block of a model, as a process that can be timed.

python -m benchmarks.multi_runner TEXT.parquet MODEL TOKENS [--autocast]

It only trains and saves, at its default batch size: it neither evaluates nor logs.
"""

import tempfile

import tyro


def main(text: str, model: str, tokens: int, /, autocast: bool = False) -> None:
    """`autocast` runs the model and the dictionaries in bf16."""
    import datasets
    import sae_lens
    from transformers import AutoConfig

    model_config = AutoConfig.from_pretrained(model)
    d = model_config.hidden_size
    hook_names = {
        f"resid-{layer}": f"blocks.{layer}.hook_resid_post" for layer in range(model_config.num_hidden_layers)
    }
    with tempfile.TemporaryDirectory() as directory:
        config = sae_lens.MultiSAETrainingRunnerConfig(
            saes={name: sae_lens.StandardTrainingSAEConfig(d_in=d, d_sae=8 * d) for name in hook_names},
            hook_names=hook_names,
            model_name=model,
            training_tokens=tokens,
            autocast=autocast,
            autocast_lm=autocast,
            logger=sae_lens.LoggingConfig(log_to_wandb=False),
            checkpoint_path=None,
            output_path=directory,
        )
        dataset = datasets.IterableDataset.from_parquet(text)
        sae_lens.MultiSAETrainingRunner(config, override_dataset=dataset).run()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
