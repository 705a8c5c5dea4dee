from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from eagle3pipe.settings.fields import Affects, Section


class StepSettings(Section):
    """What decides one optimizer step. These appear under `train`."""

    optimizer: Annotated[Literal["adamw", "muon"], Affects.WEIGHTS] = "muon"
    """`muon` updates the matrices with Muon, scaled to share `lr` with AdamW, and the rest with AdamW.
    It gave a better small draft."""
    loss: Annotated[Literal["kl_div", "lk_hybrid"], Affects.WEIGHTS] = "kl_div"
    """`lk_hybrid` moves from KL divergence to the rejection rate itself as the draft gets a token right.
    It did no better on a small draft."""
    ttt_steps: Annotated[PositiveInt, Affects.WEIGHTS] = 3
    """Draft positions that are trained, each on the draft's own state from the one before."""
    ttt_decay: Annotated[float, Field(gt=0, le=1), Affects.WEIGHTS] = 1.0
    """Experimental. Weight of each draft position's loss, relative to the one before."""
    max_grad_norm: Annotated[PositiveFloat, Affects.WEIGHTS] = 1.0
    """Experimental. Gradients are scaled down to this norm."""
    weight_decay: Annotated[NonNegativeFloat, Affects.WEIGHTS] = 0.01
    """Experimental. Decoupled weight decay of the matrices."""
    input_noise: Annotated[NonNegativeFloat, Affects.WEIGHTS] = 0.0
    """Experimental. Half-width of uniform noise added to the target's states during training.
    It did not help a small draft."""
    fp8: Annotated[bool, Affects.WEIGHTS] = False
    """Experimental. Multiply most matrices in FP8 (Ada, Hopper or later): faster steps, noisier gradients."""
