"""A slow float64 twin of each detector, written from its formula. It shares no code with oodlake.

Each takes the fit set `f`, the scored rows `x` and the parameters. Both have logits `z`, features
`h` and the class rows `w` and `b` of the head; under a class subset those of `x` are cut.
"""

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax, logit, logsumexp, rel_entr, softmax, xlogy
from scipy.stats import multivariate_normal, weibull_min

norm = np.linalg.norm


def _unit(h):
    return h / np.maximum(norm(h, axis=1, keepdims=True), 1e-300)


def _p(z):
    return softmax(z, axis=1)


def _complement(p):
    """1 - p as the sum of the other probabilities, which does not round to 0."""
    return p @ (1 - np.eye(p.shape[1]))


def _top_odds(z):
    ascending = np.sort(z, axis=1)
    return ascending[:, -1] - logsumexp(ascending[:, :-1], axis=1)


def _energy(x, h):
    return logsumexp(h @ x.w.T + x.b, axis=1)


def _class_means(h, y):
    return np.array([h[y == k].mean(axis=0) for k in np.unique(y)])


def _quadratic(gaps, about):
    """gapᵀ (aboutᵀ·about / N)⁺ gap, through the SVD of the rows so that nothing is squared."""
    _, values, axes = np.linalg.svd(about / np.sqrt(len(about)), full_matrices=False)
    keep = values > 1e-6 * values[0]
    return [((gap @ axes[keep].T / values[keep]) ** 2).sum(axis=1) for gap in gaps]


def _nearest_class(fit_h, y, h):
    means = _class_means(fit_h, y)
    within = fit_h - means[np.unique(y, return_inverse=True)[1]]
    return np.min(_quadratic((h - mean for mean in means), within), axis=0)


def _residual_norm(f, h, dim):
    width = h.shape[1]
    dim = dim or (1000 if width >= 2048 else 512 if width >= 768 else width // 2)
    origin = -np.linalg.pinv(f.w) @ f.b
    principal = np.linalg.svd(f.h - origin, full_matrices=False)[2][:dim]
    return norm((h - origin) - (h - origin) @ principal.T @ principal, axis=1)


def _top_k(h, percentile):
    k = max(h.shape[1] - int(np.round(percentile * h.shape[1])), 1)
    kept = np.argsort(np.argsort(-h, axis=1, kind="stable"), axis=1) < k
    top = (h * kept).sum(axis=1, keepdims=True)
    return kept, k, h.sum(axis=1, keepdims=True) / np.where(top == 0, 1, top)


def _ensemble(x):
    return np.array([_p(x.z), _p(x.other_z)])


def msp(f, x, temperature):
    return _top_odds(x.z / temperature)


def max_logit(f, x):
    return x.z.max(axis=1)


def energy(f, x, temperature):
    return temperature * logsumexp(x.z / temperature, axis=1)


def temperature_scaling(f, x):
    def loss(log_t):
        return -log_softmax(f.z / np.exp(log_t), axis=1)[np.arange(len(f.y)), f.y].mean()

    best = minimize_scalar(loss, bounds=np.log([1e-3, 1e3]), options={"xatol": 1e-9})
    return _top_odds(x.z / np.exp(best.x))


def entropy(f, x):
    return xlogy(_p(x.z), _p(x.z)).sum(axis=1)


def margin(f, x):
    return np.diff(np.sort(x.z, axis=1))[:, -1]


def doctor(f, x):
    p = _p(x.z)
    return np.log((p * p).sum(axis=1) / (p * _complement(p)).sum(axis=1))


def gen(f, x, gamma, m):
    p = np.sort(_p(x.z), axis=1)
    return -((p * _complement(p)) ** gamma)[:, -m:].sum(axis=1)


def kl_matching(f, x):
    predicted = f.z.argmax(axis=1)
    templates = [
        _p(f.z)[predicted == k].mean(axis=0)[x.classes] for k in set(predicted) & set(x.classes)
    ]
    return -np.min([rel_entr(_p(x.z), d / d.sum()).sum(axis=1) for d in templates], axis=0)


def weibull_of(tail):
    """The maximum-likelihood Weibull of a tail that is shifted to start at 10,000."""
    scaled = (tail - tail.min() + 10_000) / (np.ptp(tail) + 10_000)

    def equation(c):
        return np.average(np.log(scaled), weights=scaled**c) - 1 / c - np.log(scaled).mean()

    c = brentq(equation, 1, 1e12, rtol=1e-14)
    scale = np.mean(scaled**c) ** (1 / c) * (np.ptp(tail) + 10_000)
    return weibull_min(c, loc=tail.min() - 10_000, scale=scale)


def openmax(f, x, tail, alpha):
    alpha = min(alpha, x.z.shape[1])
    ranks = np.argsort(np.argsort(-x.z, axis=1, kind="stable"), axis=1)
    v = np.maximum(alpha - ranks, 0) / alpha
    for column, k in enumerate(x.classes):
        if (f.y == k).any():
            mean = f.z[f.y == k].mean(axis=0)
            fitted = weibull_of(np.sort(norm(f.z[f.y == k] - mean, axis=1))[-tail:])
            with np.errstate(over="ignore"):
                v[:, column] *= fitted.cdf(norm(x.whole_z - mean, axis=1))
    return logsumexp(x.z * (1 - v), axis=1) - (x.z * v).sum(axis=1)


def gradnorm(f, x, temperature):
    return norm(x.h, 1, axis=1) * norm(x.z.shape[1] * _p(x.z / temperature) - 1, 1, axis=1)


def grad_uncertainty(f, x):
    return (norm(x.h, axis=1) ** 2 + 1) * norm(x.z.shape[1] * _p(x.z) - 1, axis=1) ** 2


def feature_norm(f, x):
    return norm(x.h, 1, axis=1)


def residual(f, x, dim):
    return -_residual_norm(f, x.h, dim)


def vim(f, x, dim):
    alpha = f.z.max(axis=1).mean() / _residual_norm(f, f.h, dim).mean()
    return logsumexp(x.z, axis=1) - alpha * _residual_norm(f, x.h, dim)


def mahalanobis(f, x):
    return -_nearest_class(f.h, f.y, x.h)


def relative_mahalanobis(f, x):
    mean = f.h.mean(axis=0)
    return _quadratic([x.h - mean], f.h - mean)[0] + mahalanobis(f, x)


def mahalanobis_pp(f, x):
    return -_nearest_class(_unit(f.h), f.y, _unit(x.h))


def multi_mahalanobis(f, x, layers, weights):
    names = layers or list(f.layers)
    distances = [_nearest_class(f.layers[name], f.y, x.layers[name]) for name in names]
    return -np.dot(weights or np.ones(len(names)), distances)


def gmm(f, x, epsilon):
    terms = []
    for k in np.unique(f.y):
        own = f.h[f.y == k]
        covariance = np.cov(own.T, bias=True) + epsilon * np.eye(own.shape[1])
        density = multivariate_normal(own.mean(axis=0), covariance)
        terms.append(np.log(len(own) / len(f.h)) + density.logpdf(x.h))
    return logsumexp(terms, axis=0)


def knn(f, x, k):
    return -np.sort(cdist(_unit(x.h), _unit(f.h)), axis=1)[:, k - 1]


def nnguide(f, x, k):
    guided = _unit(x.h) @ _unit(f.h).T * logsumexp(f.z, axis=1)
    return logsumexp(x.z, axis=1) * np.sort(guided, axis=1)[:, -k:].mean(axis=1)


def relation(f, x, power):
    r = np.maximum(_unit(x.h) @ _unit(f.h).T, 0) * (_p(x.z) @ _p(f.z)[:, x.classes].T)
    return np.where(r > 0.03, r**power, 0).sum(axis=1)


def cfood(f, x, rho, fraction):
    assert fraction == 1, "the twin draws no sample"
    bank, n = _unit(f.h), len(f.h)
    ascending, distances = np.sort(cdist(bank, bank), axis=1), cdist(_unit(x.h), bank)
    grid = np.r_[0.001:0.1:100j, 0.105:0.5:81j, 0.51:0.99:49j]
    least = np.ones(len(x.h))
    for kappa in grid[::-1]:
        radii = ascending[:, max(int(kappa * n), 1)]
        least[(distances <= radii).mean(axis=1) >= rho] = kappa
    return -least


def grood(f, x):
    prototypes = np.vstack([_class_means(f.h, f.y), f.outliers.mean(axis=0)])

    def gradient(h):
        return _unit(h - prototypes[-1]) * _p(-cdist(h, prototypes))[:, -1:]

    bank = gradient(f.h[f.z.argmax(axis=1) == f.y])
    return -cdist(gradient(x.h), bank, "sqeuclidean").min(axis=1)


def cosine(f, x):
    return (_unit(x.h) @ _unit(_class_means(f.h, f.y)).T).max(axis=1)


def rcos(f, x, temperature):
    return _top_odds(_unit(x.h) @ _unit(_class_means(f.h, f.y)).T / temperature)


def mcm(f, x, temperature):
    return _top_odds(_unit(x.h) @ _unit(x.w).T / temperature)


def she(f, x):
    def pattern(k):
        choices = ((f.y == k) & (f.z.argmax(axis=1) == k), f.y == k, f.y >= 0)
        return f.h[next(rows for rows in choices if rows.any())].mean(axis=0)

    return np.array([h @ pattern(x.classes[z.argmax()]) for z, h in zip(x.z, x.h, strict=True)])


def fdbd(f, x):
    def mean_distance(z):
        others = np.arange(len(z)) != z.argmax()
        return np.mean((z.max() - z[others]) / norm(x.w[z.argmax()] - x.w[others], axis=1))

    return np.array([mean_distance(z) for z in x.z]) / norm(x.h - f.h.mean(axis=0), axis=1)


def nci(f, x, alpha):
    direction = _unit(x.h - f.h.mean(axis=0))
    return (x.w[x.z.argmax(axis=1)] * direction).sum(axis=1) + alpha * norm(x.h, 1, axis=1)


def neco(f, x, dim, max_logit):
    mean, deviation = f.h.mean(axis=0), np.where(np.ptp(f.h, axis=0) > 0, f.h.std(axis=0), 1)
    axes = np.linalg.svd((f.h - mean) / deviation, full_matrices=False)[2]
    standard = (x.h - mean) / deviation
    share = norm(standard @ axes[: dim or min(100, len(mean) // 2)].T, axis=1) / norm(
        standard, axis=1
    )
    return share * x.z.max(axis=1) if max_logit else share


def pnml(f, x):
    s = _quadratic([_unit(x.h)], _unit(f.h))[0][:, None] / len(f.h)
    q = _p(_unit(x.h) @ x.w.T + x.b)
    return -np.log((q / (q + (1 - q) * q ** (s / (1 + s)))).sum(axis=1)) / np.log(q.shape[1])


def react(f, x, percentile):
    return _energy(x, np.minimum(x.h, np.quantile(f.h, percentile)))


def vra(f, x, lower_percentile, upper_percentile):
    return _energy(x, np.clip(x.h, *np.quantile(f.h, [lower_percentile, upper_percentile], axis=0)))


def ash_p(f, x, percentile):
    return _energy(x, x.h * _top_k(x.h, percentile)[0])


def ash_b(f, x, percentile):
    kept, k, _ = _top_k(x.h, percentile)
    return _energy(x, kept * x.h.sum(axis=1, keepdims=True) / k)


def ash_s(f, x, percentile):
    kept, _, rho = _top_k(x.h, percentile)
    return _energy(x, x.h * kept * np.exp(rho))


def scale(f, x, percentile):
    return _energy(x, x.h * np.exp(_top_k(x.h, percentile)[2]))


def lts(f, x, percentile):
    rho = _top_k(np.maximum(x.h, 0), percentile)[2]
    return logsumexp(np.where(rho == 0, 1, rho) ** 2 * x.z, axis=1)


def dice(f, x, percentile):
    mean = f.h.mean(axis=0)
    kept = x.w * mean > np.quantile(f.w * mean, percentile)
    return logsumexp(x.h @ (x.w * kept).T + x.b, axis=1)


def sirc(f, x, secondary, dim):
    def second(rows):
        return residual(f, rows, dim) if secondary == "residual" else feature_norm(f, rows)

    sigma = second(f).std()
    a = second(f).mean() - 3 * sigma
    others = np.sort(_p(x.z), axis=1)[:, :-1].sum(axis=1)
    return -np.log(others) - np.logaddexp(0, -(second(x) - a) / sigma)


def odin(f, x):
    return _top_odds(x.odin / 1000)


def stored(f, x, score):
    return x.scores[score]


def s1(f, x, discriminator):
    return x.extra


def s2(f, x, discriminator):
    return logit(expit(x.extra) * _p(x.z).max(axis=1))


def s3(f, x, discriminator):
    q, k = expit(x.extra), x.z.shape[1]
    value = q * _p(x.z).max(axis=1) + (1 - q) / k
    return logit((k * value - 1) / (k - 1))


def ensemble_msp(f, x, members):
    return _top_odds(np.log(_ensemble(x).mean(axis=0)))


def ensemble_entropy(f, x, members):
    mean = _ensemble(x).mean(axis=0)
    return xlogy(mean, mean).sum(axis=1)


def ensemble_mutual_information(f, x, members):
    return -rel_entr(_ensemble(x), _ensemble(x).mean(axis=0)).sum(axis=2).mean(axis=0)
