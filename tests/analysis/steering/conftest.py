from types import SimpleNamespace

import pytest
import torch

from sae import SAE, Origin, Scope


@pytest.fixture
def scope(tiny_run):
    return Scope.load(tiny_run, device="cpu")


@pytest.fixture(scope="session")
def create_scope(tiny_model):
    """`create_scope(layer, site, model=..., **sae_settings)`: a scope with a random dictionary of width 64."""

    def create_scope(layer=0, site="resid", model=tiny_model, device="cpu", seed=1, **sae_settings):
        generator = torch.Generator().manual_seed(seed)
        weights = [0.4 * torch.randn(shape, generator=generator) for shape in [(64, 32), (64,), (64, 32), (32,)]]
        scope = Scope.load(tiny_model, model, device)  # any directory serves as the run, since `sae` is assigned
        sae = SAE(*weights, origin=Origin(str(tiny_model), layer, site, 32), **sae_settings)
        scope.sae = sae.to(device).requires_grad_(False)
        return scope

    return create_scope


@pytest.fixture(
    params=[
        pytest.param({}, id="relu"),
        pytest.param({"k": 3}, id="topk"),
        pytest.param({"threshold": torch.full((64,), 0.8)}, id="jumprelu"),
        pytest.param({"subtract_b_dec": True}, id="subtract_b_dec"),
        pytest.param({"normalize": "constant_norm_rescale"}, id="normalized"),
    ]
)
def sae_settings(request):
    return request.param


@pytest.fixture(scope="session")
def reference(tiny_model):
    """Dense codes and plain PyTorch hooks on a separately loaded model, which share no code with the product."""

    def encode(sae, x):
        """The codes, and the factor on the decoder's output."""
        scale = x.norm(dim=-1, keepdim=True) / 32**0.5 if sae.normalize != "none" else 1.0
        codes = ((x / scale - sae.b_dec * sae.subtract_b_dec) @ sae.W_enc + sae.b_enc).relu()
        if sae.k:
            codes = codes * (codes >= codes.topk(sae.k).values[..., -1:])
        if sae.threshold is not None:
            codes = codes * (codes > sae.threshold)
        return codes, scale

    def compute_logits(input_ids, edits, model_directory=tiny_model):
        """`edits` maps a module's path to `edit(module_input, module_output)`, which returns the new output."""
        from transformers import AutoModelForCausalLM

        def create_hook(edit):
            def replace_output(_, args, output):
                if isinstance(output, tuple):
                    return edit(args[0] if args else None, output[0]), *output[1:]
                return edit(args[0], output)

            return replace_output

        model = AutoModelForCausalLM.from_pretrained(model_directory).eval()
        for path, edit in edits.items():
            model.get_submodule(path).register_forward_hook(create_hook(edit))
        return model(input_ids).logits

    return SimpleNamespace(encode=encode, compute_logits=compute_logits)
