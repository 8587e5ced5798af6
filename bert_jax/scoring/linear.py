"""Logistic regression on frozen vectors, for a head's first weights and to find wrong labels."""

import warnings

import numpy as np

# The logit of a class that has no example.
_ABSENT = -20.0


def fit(
    vectors: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    looseness: float,
    weights: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The [width, classes] kernel and the bias.

    `looseness` is scikit-learn's C. The vectors are centred and scaled for the fit, so that it
    means the same for any model.
    """
    from sklearn import exceptions, linear_model

    kernel, bias = np.zeros((vectors.shape[1], class_count)), np.full(class_count, _ABSENT)
    present = np.unique(classes)
    bias[present] = 0
    if len(present) > 1:
        centre = vectors.mean(0)
        size = np.sqrt(vectors.var(0).sum()) or 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = linear_model.LogisticRegression(C=looseness)
            model.fit((vectors - centre) / size, classes, weights)
        # Of two classes, it has only the second's logit.
        by_class = np.array([[-0.5, 0.5]]) if len(present) == 2 else np.eye(len(present))
        kernel[:, present] = model.coef_.T @ by_class / size
        bias[present] = model.intercept_ @ by_class - centre @ kernel[:, present]
    return kernel.astype(np.float32), bias.astype(np.float32)
