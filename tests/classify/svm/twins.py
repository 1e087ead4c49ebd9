"""MeanSGD as the paper gives it, one row and one classifier at a time, and rows to try it on."""

import numpy as np

from dkt.classify.svm.rows import epoch_draws, epoch_order
from tests.store.stores import write_features


def blobs(count, features, classes, seed=0, spread=1.0):
    """Return float16 rows of about unit length around a centre a class, and their labels."""
    random = np.random.default_rng(seed)
    labels = random.permutation(count) % classes
    x = random.normal(size=(classes, features))[labels]
    x += spread * random.normal(size=x.shape)
    return (x / np.sqrt(features * (1 + spread**2))).astype(np.float16), labels


def store_of(path, x, labels, chunk_rows=100, **options):
    classes = [f"class {i}" for i in range(labels.max() + 1)]
    return write_features(path, x, labels, classes, chunk_rows=chunk_rows, **options)


def one_vs_all(classes):
    return 2 * np.eye(classes, dtype=np.int8) - 1


def slow_mean_sgd(x, labels, target, settings):
    """Return the float64 weights and bias of one classifier, whose `target` may hold zeros."""
    x, y, count = x.astype(float), target[labels], len(x)
    balance = max(settings.balance / max(1, (target > 0).sum()) ** 0.5, min(1, settings.balance))
    share = min(1, balance * max(1, (y > 0).sum()) / max(1, (y < 0).sum()))
    regularization = settings.regularization * (y != 0).mean()
    steps = -(-count // settings.replicas)
    w, b, ends = np.zeros(x.shape[1]), 0.0, []
    for epoch in range(settings.epochs):
        draws = epoch_draws(count, settings.seed, epoch)
        weights = np.where(y > 0, 1, draws < share if settings.fast else share)
        replicas = []
        for rows in np.array_split(epoch_order(count, settings.seed, epoch), settings.replicas):
            u, c = w.copy(), b
            for k in range(steps):
                eta = settings.step / (1 + regularization * settings.step * (epoch * steps + k + 1))
                violated = k < len(rows) and y[rows[k]] * (u @ x[rows[k]] + c) < 1
                u *= 1 - eta * regularization
                if violated:
                    u += eta * weights[rows[k]] * y[rows[k]] * x[rows[k]]
                    c += 0.01 * eta * weights[rows[k]] * y[rows[k]]
            replicas.append(np.append(u, c))
        ends.append(np.mean(replicas, axis=0))
        w, b = ends[-1][:-1], ends[-1][-1]
    result = np.mean(ends, axis=0) if settings.mean else ends[-1]
    return result[:-1], result[-1]
