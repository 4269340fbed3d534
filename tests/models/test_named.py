"""Networks from timm and torchvision. Tests are offline, so they fill the hub cache themselves."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants

import orchestrator
from orchestrator.config.resolution import compose_run
from orchestrator.errors import ConfigError
from orchestrator.training.preflight import build_components
from support.fitting import build_job, run_fit

SMALL = ("data.train_limit=32", "data.val_size=10", "data.batch_size=16", "train.steps=2")
PRETRAINED = "model=resnet18.a1_in1k"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def pretrained_weights(hub_cache):
    """Cache random weights as resnet18.a1_in1k, and return the network and its weights file."""
    repository, revision = hub_cache / "models--timm--resnet18.a1_in1k", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    file = repository / "snapshots" / revision / "model.safetensors"
    file.parent.mkdir(parents=True)
    network = timm.create_model("resnet18", zero_init_last=False).eval()
    safetensors.torch.save_file(network.state_dict(), file)
    return network, file


@pytest.mark.parametrize(
    ("name", "parameter_millions"),
    [
        ("vgg16", 134.3),
        ("resnet18", 11.2),
        ("resnet34", 21.3),
        ("resnet50", 23.5),
        ("squeezenet", 0.7),
        ("mobilenet_v1", 3.2),
        ("mobilenet_v2", 2.2),
        ("mobilenet_v3", 4.2),
        ("efficientnet", 4.0),
        ("vit_tiny_patch16_224", 5.5),
    ],
)
def test_network_accepts_small_grayscale_images_and_has_expected_size(name, parameter_millions):
    job = build_job(f"model={name}")
    network = build_components(job.spec, job.manifest).network
    assert (
        round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == parameter_millions
    )


@pytest.mark.parametrize("name", ["squeezenet", "mobilenetv3_small_050", "residual"])
def test_network_trains_and_loads_without_trust(name, tmp_path):
    run = run_fit(f"model={name}", *SMALL)
    assert run.result.status == "finished", run.result.traceback
    model = orchestrator.load(run.save(tmp_path / "bundle"))
    evaluation = model.score(*run.job.data.load_arrays("val"))
    assert evaluation.loss == pytest.approx(run.result.best.metrics["val_loss"], rel=1e-4)


def test_frozen_backbone_keeps_weights_and_uses_pretrained_normalization(
    pretrained_weights, tmp_path
):
    original, file = pretrained_weights
    run = run_fit(PRETRAINED, "model.freeze=true", *SMALL)
    file.unlink()
    model = orchestrator.load(run.save(tmp_path / "bundle"))
    fine_tuned = model.network.network
    for name, weight in original.state_dict().items():
        assert name.startswith("fc") or torch.equal(weight, fine_tuned.state_dict()[name])

    first_pixels = []
    fine_tuned.register_forward_pre_hook(
        lambda _, inputs: first_pixels.append(inputs[0][0, :, 0, 0])
    )
    model.predict(np.full((8, 8), 16))
    normalized_white = (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]
    assert first_pixels[0].tolist() == pytest.approx(normalized_white, rel=1e-5)


def test_weights_tag_implies_pretrained_and_image_size():
    spec = compose_run(["data=image_folder", PRETRAINED])
    assert (spec.model.pretrained, spec.data.image_size, spec.data.normalize) == (True, 224, "unit")
    assert not compose_run([PRETRAINED, "model.pretrained=false"]).model.pretrained
    assert compose_run(["experiment=cats_dogs", PRETRAINED]).data.image_size == 64


@pytest.mark.usefixtures("hub_cache")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("model=resnet_18", "Did you mean resnet18?"),
        ("model=resnet18.a1_in1", "Did you mean resnet18.a1_in1k?"),
        ("model=resnet18 model.freeze=true", "needs model.pretrained=true"),
        (f"{PRETRAINED} data.normalize=standard", "their own normalization"),
        (PRETRAINED, "Cannot get the weights of resnet18.a1_in1k"),
    ],
)
def test_invalid_model_settings_raise(settings, expected):
    with pytest.raises(ConfigError) as caught:
        orchestrator.train(settings, quiet=True)
    assert expected in str(caught.value)
