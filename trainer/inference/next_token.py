"""Chooses each row's next token from its logits: the likeliest, or a sample.

Nothing here sorts the vocabulary or draws a random number for each of its tokens. On a CPU, either would take longer
than a small model does.

Shapes in names: B rows, V the vocabulary, C slots of a row's text, G groups of tokens, T tokens of a group.
"""

import math

import jax
import jax.numpy as jnp

from trainer.inference.settings import DecodingSettings


def choose_tokens(
    logits_BxV: jax.Array, texts_BxC: jax.Array, keys_B: jax.Array, settings: DecodingSettings
) -> jax.Array:
    """Returns each row's next token, which depends only on that row's logits, text and random key.

    `texts_BxC` has the tokens so far, padded with any number from V up. Tokens that tie at the edge of top-k or top-p
    are all kept.
    """
    if settings.repetition_penalty != 1:
        logits_BxV = _penalise_repeats(logits_BxV, texts_BxC, settings.repetition_penalty)
    if not settings.temperature:
        return jnp.argmax(logits_BxV, axis=1)

    temperature = max(settings.temperature, float(jnp.finfo(jnp.float32).tiny))
    weights_BxV = jnp.exp((logits_BxV - logits_BxV.max(axis=1, keepdims=True)) / temperature)
    if 0 < settings.top_k < logits_BxV.shape[1]:
        lowest_kept_Bx1 = jax.lax.top_k(logits_BxV, settings.top_k)[0].min(axis=1, keepdims=True)
        weights_BxV = jnp.where(logits_BxV >= lowest_kept_Bx1, weights_BxV, 0)
    return _sample_top_p(_in_groups(weights_BxV), keys_B, settings.top_p)


def _penalise_repeats(logits_BxV: jax.Array, texts_BxC: jax.Array, penalty: float) -> jax.Array:
    """Returns the logits with a penalty on each token in the text, however often it occurs (Keskar et al. 2019)."""
    rows_Bx1 = jnp.arange(len(logits_BxV))[:, None]
    repeats_BxC = logits_BxV.at[rows_Bx1, texts_BxC].get(mode="clip")
    penalised_BxC = jnp.where(repeats_BxC < 0, repeats_BxC * penalty, repeats_BxC / penalty)
    return logits_BxV.at[rows_Bx1, texts_BxC].set(jnp.nan_to_num(penalised_BxC), mode="drop")


def _in_groups(weights_BxV: jax.Array) -> jax.Array:
    """Cuts the vocabulary into about √V groups of about √V tokens. Padding has no weight."""
    rows, vocabulary_size = weights_BxV.shape
    group_size = 2 ** math.ceil(math.log2(vocabulary_size) / 2)
    return jnp.pad(weights_BxV, [(0, 0), (0, -vocabulary_size % group_size)]).reshape(rows, -1, group_size)


def _sample_top_p(weights_BxGxT: jax.Array, keys_B: jax.Array, top_p: float) -> jax.Array:
    """Draws a token in proportion to its weight from each row's nucleus (Holtzman et al. 2020), by rejection.

    A token is in the nucleus if those that outweigh it hold less than `top_p` of the weight. If the drawn one is not,
    the whole nucleus outweighs it, so the next draw is among those that do. The token that is accepted thus has
    exactly the nucleus's distribution, and each rejection halves the weight that is left, on average.
    """
    group_weights_BxG = weights_BxGxT.sum(axis=2)
    draw = jax.vmap(_draw_above, in_axes=(0, 0, 0, 0, None))
    tokens_B, drawn_weights_B = draw(weights_BxGxT, group_weights_BxG, jnp.zeros(len(keys_B)), keys_B, 0)
    if top_p >= 1:
        return tokens_B
    nucleus_weights_B = top_p * group_weights_BxG.sum(axis=1)

    def redraw_rejected(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, attempt, tokens_B, drawn_weights_B = state
        heavier_BxG = jnp.where(weights_BxGxT > drawn_weights_B[:, None, None], weights_BxGxT, 0).sum(axis=2)
        heavier_B = heavier_BxG.sum(axis=1)
        # The likeliest token is always in the nucleus, even if `top_p` rounds to 0.
        is_rejected_B = (heavier_B >= nucleus_weights_B) & (heavier_B > 0)
        new_tokens_B, new_weights_B = draw(weights_BxGxT, heavier_BxG, drawn_weights_B, keys_B, attempt)
        tokens_B = jnp.where(is_rejected_B, new_tokens_B, tokens_B)
        drawn_weights_B = jnp.where(is_rejected_B, new_weights_B, drawn_weights_B)
        return is_rejected_B.any(), attempt + 1, tokens_B, drawn_weights_B

    first_state: tuple[jax.Array, ...] = (jnp.array(True), jnp.array(1), tokens_B, drawn_weights_B)
    return jax.lax.while_loop(lambda state: state[0], redraw_rejected, first_state)[2]


def _draw_above(
    weights_GxT: jax.Array, group_weights_G: jax.Array, floor: jax.Array, key: jax.Array, attempt: int | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draws one of the tokens that weigh more than `floor`, and returns it with its weight.

    `group_weights_G` has each group's total over those tokens. A group is drawn first, and then a token in it.
    """
    group_key, token_key = jax.random.split(jax.random.fold_in(key, attempt))
    group = jax.random.categorical(group_key, jnp.log(group_weights_G))
    weights_T = weights_GxT[group]
    index = jax.random.categorical(token_key, jnp.log(jnp.where(weights_T > floor, weights_T, 0)))
    return group * len(weights_T) + index, weights_T[index]
