"""The draft's forward pass and loss, equal to speculators' but only on the rows that are scored."""

import math
from types import ModuleType

import torch
from torch import Tensor

from eagle3pipe.training.step.batch import Rows
from eagle3pipe.training.step.matrix import linear, normed_linear
from eagle3pipe.training.step.weights import Weights


def angle_table(w: Weights, positions: int) -> Tensor:
    """[positions, D]: the cosines, then the sines."""
    cos, sin = w.rotary(w.target_norm, torch.arange(positions, device=w.device)[None])
    return torch.cat([cos[0].chunk(2, 1)[0], sin[0].chunk(2, 1)[0]], 1)


def unroll(
    w: Weights, ops: ModuleType, states: Tensor, input_ids: Tensor, rows: Rows, angles: Tensor
) -> list[Tensor]:
    """The head's input [R, H] at each draft position."""
    eps, width = w.layer.rms_norm_eps, w.layer.hidden_size
    heads, kv_heads = w.layer.num_attention_heads, w.layer.num_key_value_heads
    steps, count = rows.scored.shape

    # Every draft position reads the same tokens, shifted, so their share of q, k and v is computed once.
    token_q = normed_linear(w.embedding[input_ids[rows.padded]], w.token_norm, width, eps, w.q_of_token, ops)
    token_kv = normed_linear(w.embedding[input_ids], w.token_norm, width, eps, w.kv_of_token, ops)

    if w.input_norm is None:
        state = linear(states, w.fc)
    else:
        normed_width = width if w.config.fc_norm else states.shape[1]
        state = normed_linear(states, w.input_norm, normed_width, eps, w.fc, ops)
    _, normed = ops.add_norm(state, None, w.state_norm, eps, w.dtype, False)
    context = ops.add_rotate(linear(normed, w.kv_of_state), token_kv, angles[rows.positions], kv_heads)

    # From here on, only the rows.
    state, token_kv = state.index_select(0, rows.at), token_kv.index_select(0, rows.padded)
    positions = rows.positions[rows.at]
    own = context.new_empty(0, count, *context.shape[1:])
    outputs = []
    for k in range(steps):
        turn = angles[positions + k]
        state, normed = ops.add_norm(state, None, w.state_norm, eps, w.dtype, w.config.norm_before_residual)
        if k:
            kv = ops.add_rotate(linear(normed, w.kv_of_state), token_kv[k : k + count], turn, kv_heads)
            own = torch.cat([own, kv[None]])
        queries = ops.add_rotate(linear(normed, w.q_of_state), token_q[k : k + count], turn, heads)
        attended = linear(ops.attend(queries, context, own, rows), w.out)
        state, normed = ops.add_norm(state, attended, w.mlp_norm, eps, w.dtype, False)
        mixed = linear(ops.swiglu(linear(normed, w.gate_up)), w.down)
        state, output = ops.add_norm(state, mixed, w.final_norm, eps, w.dtype, w.config.norm_output)
        outputs.append(output)
    return outputs


@torch.no_grad()
def score(
    w: Weights,
    ops: ModuleType,
    outputs: list[Tensor],
    last_states: Tensor,
    rows: Rows,
    shares: Tensor | None,
    hybrid: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Sums of losses and of hits [2, steps], and the gradient of each output.

    `shares` [steps] is the weight of one row's loss; without it there are no gradients. The head's backward
    follows its forward at once, so only one chunk of the draft's logits and of the target's ever exists.
    """
    steps, count = rows.scored.shape
    weights = rows.scored.float() if shares is None else rows.scored * shares[:, None]
    targets = last_states[rows.padded].to(w.dtype)
    targets = ops.normalise(targets, w.target_norm, w.layer.hidden_size, w.layer.rms_norm_eps)
    chunks = math.ceil(count * len(w.target_head) / ops.LOGITS_AT_ONCE)
    size = math.ceil(count / chunks)
    results = torch.empty(2, steps, count, device=w.device)
    gradients: list[list[Tensor]] = [[] for _ in outputs]
    for low in range(0, count, size):
        high = min(low + size, count)
        summary = ops.summarise(targets[low : high + steps - 1] @ w.target_head.T)
        for k, output in enumerate(outputs):
            x = output[low:high]
            logits, kept = (linear(x, w.head), None) if shares is None else w.head.forward(x)
            target = [part[k : k + high - low] for part in summary]
            losses, hits, logits = ops.compare(logits, target, weights[k, low:high], hybrid)
            results[0, k, low:high], results[1, k, low:high] = losses, hits
            if shares is not None:
                gradients[k].append(w.head.backward(logits, kept))
            del logits, target
        del summary
    joined = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in gradients if parts]
    return (results * rows.scored).sum(2), joined
