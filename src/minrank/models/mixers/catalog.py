"""The mixers that `model.mixers` can name."""

from contextlib import suppress

from minrank.constructors import mixer_name, resolve
from minrank.errors import MinrankError, did_you_mean
from minrank.models.mixers.additive import Gla, Mamba2, RetNet
from minrank.models.mixers.attention import LinearMixer, SoftmaxMixer
from minrank.models.mixers.base import Mixer
from minrank.models.mixers.delta import DeltaNet, GatedDeltaNet, Kda
from minrank.models.mixers.kernel import KernelMixer
from minrank.models.mixers.sketch import SketchMixer
from minrank.models.mixers.window import SlidingWindow

MIXERS: dict[str, type[Mixer]] = {
    "softmax": SoftmaxMixer,
    "linear_qk": LinearMixer,
    "kernel": KernelMixer,
    "sketch": SketchMixer,
    "window": SlidingWindow,
    "retnet": RetNet,
    "gla": Gla,
    "mamba2": Mamba2,
    "deltanet": DeltaNet,
    "gated_deltanet": GatedDeltaNet,
    "kda": Kda,
}


def find_mixer(name: str | type[Mixer]) -> type[Mixer]:
    """Return a built-in mixer by its name, or a user's by its `module.Class`."""
    found: object = MIXERS.get(mixer_name(name), name) if isinstance(name, str) else name
    if isinstance(found, str) and "." in found:
        with suppress(ImportError, AttributeError, ValueError):
            found = resolve(found)
    if isinstance(found, type) and issubclass(found, Mixer):
        return found
    raise MinrankError(
        f"model.mixers has {name}, which is not a mixer.{did_you_mean(str(name), MIXERS)} The choices "
        f"are {', '.join(MIXERS)}, or the module.Class of a minrank.Mixer that can be imported."
    )
