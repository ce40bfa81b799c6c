import json
import math
from pathlib import Path

import pytest
import torch
from monai.networks.nets import SwinUNETR
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from inference.errors import ModelError
from inference.networks.swin import SwinEncoder
from inference.networks.vit import TileEncoder
from inference.training import loop, pretrained
from inference.training.pretraining import MaskedValues, MaskedVolume, TileContrast, altered


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def learnt(build, examples, epochs=6):
    """The least loss on examples that were held out."""
    settings = loop.Settings(epochs, batch_size=16, learning_rate=0.01)
    trained = loop.train(
        build, lambda net, batch: net(batch), examples[32:], examples[:32], settings
    )
    return min(trained.validation_losses)


def test_hidden_cubes_are_redrawn_if_the_rest_foretells_them_and_not_otherwise():
    def build():
        return MaskedVolume(SwinEncoder(8, 4, (1, 1), (1, 1), window=4), 16)

    uniform = torch.randn(160, 1, 1, 1, 1).sign().expand(-1, 1, 16, 16, 16)
    unrelated = functional.interpolate(torch.randn(160, 1, 2, 2, 2).sign(), scale_factor=8)

    assert learnt(build, uniform) < 0.3
    assert learnt(build, unrelated) > 0.9


def test_three_quarters_of_each_volume_are_hidden():
    objective, shown = MaskedVolume(SwinEncoder(2, 2, (1, 1), (1, 1), window=2), 16), []
    objective.encoder.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0]))

    objective(torch.ones(3, 1, 16, 16, 16))

    assert (shown[0] == 1).flatten(1).float().mean(1).tolist() == [0.25] * 3


def test_two_views_of_a_tile_learn_to_find_each_other():
    colours = torch.randint(40, 200, (160, 1, 1, 3))
    tiles = (colours + torch.randint(20, (160, 16, 16, 3))).to(torch.uint8)

    assert learnt(lambda: TileContrast(TileEncoder(16, 8, 16, 1, 2)), tiles) < 0.6 * math.log(16)


def test_each_view_has_its_own_colours_and_direction():
    tiles = torch.full((200, 16, 16, 3), 60, dtype=torch.uint8)
    tiles[:, :8] = 220

    views = altered(tiles)

    upright = views[:, :8].mean((1, 2, 3)) > views[:, 8:].mean((1, 2, 3))
    assert 0.35 < upright.float().mean() < 0.65
    assert (views[..., 0] - views[..., 2]).mean((1, 2)).std() > 5
    assert 0 <= views.min() < views.max() <= 255


def test_hidden_values_are_predicted_from_the_rest_and_unknown_ones_are_not_used():
    def build():
        encoder = nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.Tanh())
        return MaskedValues(encoder, 8, (6, 2), ratio=0.3)

    known = torch.rand(160, 6, 2) < 0.8
    related, unrelated = torch.randn(160, 1, 1).sign(), torch.randn(160, 6, 2).sign()

    def examples(values):
        return list(zip(values.where(known, math.nan), known, strict=True))

    assert learnt(build, examples(related)) < 0.2
    assert learnt(build, examples(unrelated)) > 0.9
    assert build()((unrelated, torch.zeros_like(known))) == 0


def timm_weights(width=12):
    layers = {
        "patch_embed.proj": (width, 3, 8, 8),
        "blocks.0.norm1": (width,),
        "blocks.0.attn.qkv": (3 * width, width),
        "blocks.0.attn.proj": (width, width),
        "blocks.0.norm2": (width,),
        "blocks.0.mlp.fc1": (4 * width, width),
        "blocks.0.mlp.fc2": (width, 4 * width),
        "norm": (width,),
        "head": (10, width),
    }
    shapes = {"cls_token": (1, 1, width), "pos_embed": (1, 5, width)}
    for layer, shape in layers.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    return {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}


def vit(weights, images, heads):
    """Equations 1 to 4 of Dosovitskiy et al., on timm's names."""

    def of(layer):
        return weights[f"{layer}.weight"], weights[f"{layer}.bias"]

    def norm(tokens, layer):
        return functional.layer_norm(tokens, tokens.shape[2:], *of(layer), eps=1e-6)

    kernel, bias = of("patch_embed.proj")
    patches = functional.unfold(images, kernel.shape[2], stride=kernel.shape[2]).mT
    tokens = [weights["cls_token"].expand(len(images), 1, -1), patches @ kernel.flatten(1).T + bias]
    tokens = torch.cat(tokens, 1) + weights["pos_embed"]
    for block in (name[:-14] for name in weights if name.endswith("attn.proj.bias")):
        qkv = functional.linear(norm(tokens, f"{block}norm1"), *of(f"{block}attn.qkv"))
        q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = ((q @ k.mT / math.sqrt(q.shape[3])).softmax(3) @ v).transpose(1, 2).flatten(2)
        tokens = tokens + functional.linear(mixed, *of(f"{block}attn.proj"))
        inner = functional.linear(norm(tokens, f"{block}norm2"), *of(f"{block}mlp.fc1"))
        tokens = tokens + functional.linear(functional.gelu(inner), *of(f"{block}mlp.fc2"))
    return norm(tokens, "norm")[:, 0]


def test_timms_weights_give_timms_features_with_the_colours_they_were_trained_on(tmp_path):
    weights, path = timm_weights(), tmp_path / "model.safetensors"
    save_file(weights, path)
    colours = {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "vit_tiny_patch8_16", "pretrained_cfg": colours}
    (tmp_path / "config.json").write_text(json.dumps(config))
    encoder, tiles = TileEncoder(16, 8, 12, 1, 3), torch.randint(256, (2, 16, 16, 3))

    pretrained.load(encoder, path)

    expected = vit(weights, tiles.permute(0, 3, 1, 2) / 127.5 - 1, heads=3)
    torch.testing.assert_close(encoder(tiles), expected)
    with pytest.raises(ModelError, match="describes 3 heads; the encoder has 2"):
        pretrained.load(TileEncoder(16, 8, 12, 1, 2), path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm.bias": None}, "no weights for norm.bias"),
        ({"pos_embed": torch.ones(1, 6, 12)}, r"positions the shape \(1, 6, 12\)"),
        ({"blocks.0.ls1.gamma": torch.ones(12)}, "ls1.gamma, for which the encoder has no place"),
        ({"norm.bias": torch.full((12,), math.nan)}, "norm.bias that are not finite"),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_change_nothing(tmp_path, change, message):
    encoder = TileEncoder(16, 8, 12, 1, 3)
    before = nn.utils.parameters_to_vector(encoder.parameters())
    torch.save({"model": timm_weights() | change}, tmp_path / "vit.pth")

    with pytest.raises(ModelError, match=message):
        pretrained.load(encoder, tmp_path / "vit.pth")

    assert torch.equal(nn.utils.parameters_to_vector(encoder.parameters()), before)


def test_a_file_that_is_not_weights_is_refused(tmp_path):
    torch.save({"weight": torch.ones(1, 1), "folder": Path()}, tmp_path / "object.pt")
    torch.save([torch.ones(1, 1)], tmp_path / "list.pt")
    for name in ("text.pt", "text.safetensors"):
        (tmp_path / name).write_text("these are not weights")

    for path in [*tmp_path.iterdir(), tmp_path / "absent.pt", tmp_path / "absent.safetensors"]:
        with pytest.raises(ModelError, match=path.name):
            pretrained.load(nn.Linear(1, 1, bias=False), path)


SWIN = {"feature_size": 12, "depths": (2, 2, 2, 2), "heads": (1, 2, 2, 3), "window": 3}


@pytest.fixture(scope="module")
def monais():
    torch.manual_seed(1)
    network = SwinUNETR(1, 1, feature_size=12, num_heads=SWIN["heads"], window_size=3)
    for name, weights in network.named_parameters():
        if "bias_table" in name:
            nn.init.normal_(weights)
    return network.eval()


def test_monais_weights_give_monais_outline(tmp_path, monais):
    encoder = SwinEncoder(4, **SWIN, segments=True)
    torch.save(monais.state_dict(), tmp_path / "model.pt")
    # Its grids are padded, shifted, and smaller than a window along some axes and not others.
    volume = torch.randn(1, 1, 32, 32, 64)

    pretrained.load(encoder, tmp_path / "model.pt")

    encoder.decoder.out.load_state_dict(monais.out.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(encoder(volume)[1], monais(volume), atol=1e-3, rtol=0)


def test_a_swin_file_may_lack_the_decoder_but_not_a_part_of_it(tmp_path, monais):
    path, encoder = tmp_path / "model.pt", SwinEncoder(4, **SWIN, segments=True)
    backbone = {
        f"module.{name.replace('mlp.linear', 'mlp.fc')}": weights
        for name, weights in monais.swinViT.state_dict().items()
    }
    torch.save({"epoch": 3, "state_dict": backbone | {"module.norm.bias": torch.ones(192)}}, path)

    pretrained.load(encoder, path)

    last = encoder.stages[3].blocks[1].mlp.linear2.weight
    assert torch.equal(last, backbone["module.layers4.0.blocks.1.mlp.fc2.weight"])
    torch.save({k: v for k, v in monais.state_dict().items() if "decoder3" not in k}, path)
    with pytest.raises(ModelError, match=r"no weights for decoder\.ups\.2"):
        pretrained.load(encoder, path)


def test_an_encoder_reads_its_own_names_with_or_without_a_decoder(tmp_path):
    source, target = (SwinEncoder(4, 2, (1, 1), (1, 1), 2, segments) for segments in (True, False))
    save_file(source.state_dict(), tmp_path / "own.safetensors")
    volume = torch.randn(1, 1, 16, 16, 16)

    pretrained.load(target, tmp_path / "own.safetensors")

    assert torch.equal(target(volume)[0], source(volume)[0])
