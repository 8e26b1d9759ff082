"""Hints for the error messages that report a TensorFlow failure in a user function."""

import re

MIXED_PRECISION = r"double|float64"
# The first pattern that matches the error's text selects the hint.
ADVICE = {
    r"\bint(32|64)\b": "Write whole numbers as floats: tf.maximum(0.0, u), tf.sqrt(2.0).",
    r"\bbool\b": "Turn a comparison into numbers with tf.where or tf.cast(condition, x.dtype).",
    MIXED_PRECISION: "Cast the arrays and tensors that it captures to x.dtype.",
    r"truth value": "Use tf.where, tf.maximum and tf.minimum for if, max and min.",
    r"has no attribute": "Tensors lack NumPy's methods: write tf.reduce_sum(x, -1) for x.sum(-1).",
    r"Incompatible shapes": (
        "Points have shape [..., d] and values such as u have shape [...], so write "
        "x * u[..., None] for x * u."
    ),
    r"[Ss]ymbolic": (
        "Replace NumPy and math calls on its arguments with TensorFlow ones (tf.exp for np.exp, "
        "tf.reduce_sum(x * w, -1) for x @ w, tf.shape(x) for len(x)), or wrap them in "
        "tf.numpy_function."
    ),
}
DEFAULT_ADVICE = "Use TensorFlow operations on points of shape [..., d] and values of shape [...]."


def mixes_precisions(error: BaseException | None) -> bool:
    """Return whether `error` reports a mismatch between float32 and float64."""
    return bool(re.search(MIXED_PRECISION, str(error)))


def explain_error(error: Exception) -> str:
    """Return a hint on how to fix `error`, followed by the original message."""
    advice = (text for pattern, text in ADVICE.items() if re.search(pattern, str(error)))
    return f"{next(advice, DEFAULT_ADVICE)}\nThe cause: {error}"
