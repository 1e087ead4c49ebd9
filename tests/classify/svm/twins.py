"""MeanSGD as the paper gives it, one row and one classifier at a time, and rows to try it on."""

import numpy as np

from dkt.classify.svm.rows import GOLDEN, epoch_draws, epoch_order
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


def share_of_negatives(target, y, balance):
    k = max(1, (target > 0).sum())
    ratio = max(balance / k, min(balance, 8) / k**0.5, min(1, balance))
    return min(1, ratio * max(1, (y > 0).sum()) / max(1, (y < 0).sum()))


def slow_mean_sgd(x, labels, target, settings):
    """Return the float64 weights and bias of one classifier, whose `target` may hold zeros."""
    x, y, count = x.astype(float), target[labels], len(x)
    share = share_of_negatives(target, y, settings.balance)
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


def slow_integer_sgd(levels, steps, labels, target, settings):
    """The same with int16 sums, for rows whose blocks are `levels` times `steps`. One part."""
    y, count = target[labels], len(labels)
    share = share_of_negatives(target, y, settings.balance)
    decay = settings.regularization * settings.step * (y != 0).mean()
    v, units = [np.zeros(block.shape[1], np.int64) for block in levels], np.zeros(len(levels))
    bias, ends = 0.0, []
    for epoch in range(settings.epochs):
        draws = epoch_draws(count, settings.seed, epoch)
        for seen, row in enumerate(epoch_order(count, settings.seed, epoch), epoch * count):
            score = [u @ block[row] for u, block in zip(v, levels, strict=True)] @ (
                units * steps[row]
            )
            met = y[row] > 0 or (y[row] < 0 and draws[row] < share)
            if not met or y[row] * (score / (1 + decay * seen) + bias) >= 1:
                continue
            bias += 0.01 * y[row] * settings.step / (1 + decay * (seen + 1))
            for b in np.flatnonzero(steps[row]):
                size = settings.step * float(steps[row, b])
                units[b] = units[b] or size / 32
                peak = np.abs(v[b]).max()
                while peak + 15 * np.ceil(size / units[b]) > 32767:
                    v[b], peak = np.rint(v[b] / 2).astype(np.int64), (peak + 1) // 2
                    units[b] *= 2
                v[b] += y[row] * int(size / units[b] + seen * GOLDEN % 1) * levels[b][row]
        weights = np.hstack([u * unit for u, unit in zip(v, units, strict=True)])
        ends.append(np.append(weights / (1 + decay * (epoch + 1) * count), bias))
    result = np.mean(ends, axis=0) if settings.mean else ends[-1]
    return result[:-1], result[-1]
