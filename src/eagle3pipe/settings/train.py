import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from eagle3pipe.settings.fields import RESOLVED, Affects, Neutral, Section

WARM_SHAPE = ("window",)  # the settings of `draft` that apply to a warm start too


class DraftSettings(Section):
    """One layer of the target's width. With `train.init_from`, that draft's own kind and shape are kept, and
    only `window` applies."""

    kind: Annotated[Literal["llama", "mla"], Affects.WEIGHTS, Neutral("llama")] = "llama"
    """The layer's attention: Llama's, or latent attention (MLA) as in Kimi and DeepSeek."""
    vocab_size: Annotated[PositiveInt | None, Affects.WEIGHTS] = 32000
    """Tokens that the draft can propose, the most frequent ones. `null`: the target's whole vocabulary."""
    heads: Annotated[PositiveInt | None, Affects.WEIGHTS] = None
    """Attention heads. Default: as many as the target has."""
    kv_heads: Annotated[PositiveInt | None, Affects.WEIGHTS] = None
    """Key and value heads of a Llama draft. Default: as many as the target has, but at most 8."""
    head_dim: Annotated[PositiveInt | None, Affects.WEIGHTS] = Field(None, multiple_of=2)
    """Size of a Llama draft's heads. Default: the target's, and 128 for a target with latent attention."""
    mlp_size: Annotated[PositiveInt | None, Affects.WEIGHTS] = None
    """Inner size of the MLP. Default: the target's, but at most four times its width."""
    window: Annotated[PositiveInt | Literal["auto"] | None, Affects.WEIGHTS, Neutral(None)] = "auto"
    """The last tokens that a Llama draft [attends to](training.md#the-window); `null` is all. `auto` suits it
    to the samples' lengths, or keeps that of `train.init_from`."""
    rope_theta: Annotated[PositiveFloat, Affects.WEIGHTS] = 1e6
    """Experimental. Base of the draft's own rotary embedding, which is never scaled. An MLA draft for an MLA
    target takes the target's rotary embedding instead."""
    input_norm: Annotated[Literal["per_layer", "joint", "none"], Affects.WEIGHTS] = "per_layer"
    """Experimental. RMS norm of the three layers' states: each alone (speculators' `fc_norm`), all
    together (`norm_before_fc`), or not at all."""
    norm_before_residual: Annotated[bool, Affects.WEIGHTS] = False
    """Experimental. The residual stream starts from the normalised state. SGLang cannot serve that."""
    norm_output: Annotated[bool, Affects.WEIGHTS] = True
    """Experimental. Each draft position hands the next its state after the final norm."""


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


class TrainSettings(StepSettings):
    epochs: Annotated[PositiveInt, Affects.WEIGHTS] = 4
    """Passes over the samples."""
    max_steps: Annotated[PositiveInt | None, Affects.WEIGHTS] = None
    """Stop after this many optimizer steps, even within an epoch. The schedule ends there too."""
    lr: Annotated[PositiveFloat | None, Affects.WEIGHTS] = None
    """Peak learning rate. Default: 0.1 / sqrt(the target's width) for Muon, 0.5 / width for AdamW.
    A fine-tune has [a lower one](finetuning.md#the-learning-rate)."""
    warmup: Annotated[float, Affects.WEIGHTS] = Field(0.02, ge=0, lt=1)
    """Experimental. Share of the training over which the learning rate rises; it then falls linearly."""
    batch_tokens: Annotated[PositiveInt, Affects.WEIGHTS] = 8192
    """Tokens in one optimizer step, over all ranks and whatever their number."""
    micro_batch_tokens: PositiveInt = 8192
    """Most tokens that a rank works on at once; lower it to save memory, also on a resume. A longer
    sample goes alone, and whole."""
    train_head: Annotated[bool, Affects.WEIGHTS] = False
    """Experimental. Train the draft's output head, which starts as the target's or the warm start's.
    With little data, a frozen head did better."""
    seed: Annotated[NonNegativeInt, Affects.WEIGHTS] = 0
    """Decides the first weights and the order of samples."""
    init_from: Annotated[str | None, Affects.WEIGHTS, RESOLVED] = None
    """A draft to start from, local or on the hub. Its shape, vocabulary and layers are kept."""
    finetune: Annotated[bool, Affects.WEIGHTS, Neutral(False)] = False
    """Start from `train.init_from`, or else from `model.public_draft`, at a lower default learning rate. That
    draft is measured too: as the baseline, unless another is named. [`+recipe=finetune`](finetuning.md) sets
    this."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints. The held-out samples are measured at each."""
    keep_checkpoints: PositiveInt = 2
    """Checkpoints to keep. If the newest is damaged, training resumes from the one before."""
    max_skipped_steps: NonNegativeInt = 10
    """Steps in a row with a non-finite loss or gradient that are skipped before training gives up."""
    nproc: PositiveInt = 1
    """Training ranks on each node."""
    devices: list[NonNegativeInt] | None = None
    """GPUs that training may use. Default: all."""
    nnodes: PositiveInt = 1
    """Training nodes, which share the run folder. The log gives the command for the other nodes."""
    rendezvous: str | None = Field(None, pattern=r"^[^\s:]+:\d{1,5}$")
    """With several nodes, `HOST:PORT` at which the others reach this one."""

    def peak_lr(self, width: int) -> float:
        """The defaults change a layer's output by as much at any width."""
        usual = 0.1 / math.sqrt(width) if self.optimizer == "muon" else 0.5 / width
        if self.finetune:  # as measured on a small target, down to what Kimi's public drafts were tuned at
            usual = min(0.6 * usual, 2e-5 * (7168 / width) ** 2)
        return self.lr or usual

    @model_validator(mode="after")
    def _nodes_can_meet(self) -> Self:
        if self.nnodes > 1 and self.rendezvous is None:
            raise ValueError(
                f"train.nnodes={self.nnodes} needs train.rendezvous=HOST:PORT, "
                "an address of this node that the others can reach"
            )
        return self


class WandbSettings(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """Only `online` uploads anything. `auto` is `offline`, unless `WANDB_MODE` is `disabled`."""
    project: str = "eagle3pipe"
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user. Default: your own default."""
