"""SAELens's runner, from text to a trained dictionary on GPT-2's block 5, as a process that can be timed.

python -m benchmarks.runner TEXT.parquet TOKENS BATCH_SIZE [--tuned]

It only trains and saves: it neither evaluates nor logs, and it does not normalize, which would take an extra pass.
"""

import tempfile

import tyro


def main(text: str, tokens: int, batch_size: int, /, tuned: bool = False) -> None:
    """`tuned` enables autocast for the model and the dictionary, and compiles the dictionary."""
    import datasets
    import sae_lens

    with tempfile.TemporaryDirectory() as directory:
        config = sae_lens.LanguageModelSAERunnerConfig(
            sae=sae_lens.StandardTrainingSAEConfig(d_in=768, d_sae=6144),
            model_name="openai-community/gpt2",
            hook_name="blocks.5.hook_resid_post",
            training_tokens=tokens,
            train_batch_size_tokens=batch_size,
            autocast=tuned,
            autocast_lm=tuned,
            compile_sae=tuned,
            logger=sae_lens.LoggingConfig(log_to_wandb=False),
            checkpoint_path=None,
            output_path=directory,
        )
        dataset = datasets.IterableDataset.from_parquet(text)
        sae_lens.LanguageModelSAETrainingRunner(config, override_dataset=dataset).run()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
