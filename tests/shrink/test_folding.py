"""Finding attention in a module's graph, and folding a truncation into its weights."""

import any_modules as modules
import pytest
import torch
from any_modules import HEADS, SIZE, WIDTH, Attention
from torch import nn

from minrank.errors import MinrankError
from minrank.shrink.modules.exporting import evaluating
from minrank.shrink.modules.model import TrainedModule, weights_of

ROLES = ("queries", "keys", "values", "outputs")


def checked(module, batch):
    with evaluating(module):
        model = TrainedModule(module, batch, "Net")
        model.check([model.read(batch)[0]])
    return model


def random_maps(layer, size):
    maps = {role: torch.randn(layer.units(role), SIZE, size) / 2 for role in ROLES}
    return maps | {"offset": torch.randn(layer.units("outputs"), SIZE)}


@pytest.mark.parametrize(
    ("style", "apart"),
    [
        *((style, []) for style in ("fused", "nanogpt", "exp", "einsum", "heads_first", "grouped")),
        ("rotary", ["queries", "keys"]),
        ("gated", ["outputs"]),
    ],
)
def test_a_folded_truncation_is_the_one_of_its_definition(style, apart):
    torch.manual_seed(0)
    module = Attention(style).eval()
    model = checked(module, torch.randn(3, 7, WIDTH))
    (layer,) = model.layers
    assert [role for role, own in layer.operands.items() if not own.projection] == apart
    assert layer.units("keys") == (2 if style == "grouped" else HEADS)
    for size, shape in [(1, (1, 1)), (3, (5, 11))]:
        maps, x = random_maps(layer, size), torch.randn(*shape, WIDTH)
        small = model.truncated([maps])
        torch.testing.assert_close(small(x)[0], module.with_maps(x, maps), atol=1e-4, rtol=1e-4)
    if not apart and style != "grouped":
        assert weights_of(small)["parameters"] == HEADS * 3 * (4 * WIDTH + 3) + WIDTH


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", modules.FAMILIES)
def test_each_family_gives_its_own_outputs_at_full_size_and_has_fewer_weights_at_half(name):
    module, batch = modules.family(name)
    model = checked(module, batch(3, 7))
    assert len(model.layers) == (3 if name in ("t5", "whisper", "transformer") else 1)
    assert (model.notes, model.left_alone) == ([], {})
    assert len(model.probes) > 3
    half = model.truncated([random_maps(layer, SIZE // 2) for layer in model.layers])
    folded = 2 if name == "modernbert" else 4
    assert sum(bool(own.projection) for own in model.layers[-1].operands.values()) == folded
    assert weights_of(half)["parameters"] < weights_of(module)["parameters"] - WIDTH**2 / 2


class Shared(nn.Module):
    """One attention is used twice, and returns its weights. Another is additive."""

    def __init__(self):
        super().__init__()
        self.twice, self.pool = nn.MultiheadAttention(WIDTH, HEADS), nn.Linear(WIDTH, 1)
        self.unused = Attention("fused")

    def forward(self, x):
        for _ in range(2):
            x = x + self.twice(x, x, x)[0]
        x = x.transpose(0, 1)
        return self.pool(x).softmax(1).mT @ x, self.unused(x)


def test_shared_weights_stay_shared_and_other_attention_is_listed():
    module = Shared()
    model = checked(module, torch.randn(7, 3, WIDTH))
    (layer,) = model.layers
    assert (layer.name, len(layer.uses), model.batch_axes) == ("twice", 2, [(0, 1)])
    assert model.left_alone == {
        "forward": "its scores are no product of queries and keys",
        "unused": "the output that is measured does not depend on it",
    }
    saved = (
        weights_of(module)["parameters"]
        - weights_of(model.truncated([random_maps(layer, 4)]))["parameters"]
    )
    assert saved == HEADS * 4 * (4 * WIDTH + 3)


class Odd(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.attention, self.calls = how, Attention("fused"), 0

    def forward(self, x):
        if self.how == "values" and x.sum() > 0:  # by value
            x = -x
        if self.how == "len":
            x = x.reshape(len(x), -1, WIDTH)  # by len
        if self.how == "dropout":
            x = nn.functional.dropout(x, 0.5)
        if self.how == "length" and x.shape[1] > 8:
            x = -x
        return self.attention(x)


def line_of(comment):
    with open(__file__) as file:  # noqa: PTH123
        return next(at for at, line in enumerate(file, 1) if line.endswith(f"# {comment}\n"))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(WIDTH, 2), "Net has no attention"),
        (Odd("values"), f"cannot be exported .* at test_folding.py:{line_of('by value')}: if self"),
        (Odd("len"), f"for every shape.* at test_folding.py:{line_of('by len')}"),
        (Odd("dropout"), "answers differently each time"),
        (nn.Linear(5, 2), r"cannot take the batch \(float32\[3, 7, 32\]\)"),
    ],
)
def test_what_cannot_be_truncated_is_refused_with_its_line(module, message, capfd):
    with pytest.raises(MinrankError, match=message):
        checked(module, torch.randn(3, 7, WIDTH))
    assert capfd.readouterr() == ("", "") and module.training


def test_a_branch_on_the_length_is_noted_and_never_taken_wrongly(tmp_path):
    model = checked(Odd("length"), torch.randn(1, 7, WIDTH))
    assert "refuses some shapes" in model.notes[0]
    saved = model.exported.save(model.truncated([{}]), tmp_path / "model.pt2")
    assert saved(torch.randn(4, 8, WIDTH))[0].shape == (4, 8, WIDTH)
    with pytest.raises((AssertionError, RuntimeError)):
        saved(torch.randn(4, 9, WIDTH))
