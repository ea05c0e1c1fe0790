"""HAFVF's objective, straight from its definition. Autograd finds every derivative.

A conjugate distribution is its natural parameters `theta` and a log partition function.
"""

import math

import torch


def dirichlet(theta):
    return theta.lgamma().sum() - theta.sum().lgamma()


def gamma(theta):
    return theta[0].lgamma() - theta[0] * theta[1].log()


def natural(mu, kappa, alpha, beta):
    """Of a normal-inverse-gamma distribution: [4, ...]."""
    return torch.stack(torch.broadcast_tensors(kappa * mu, kappa, alpha, beta + kappa * mu**2 / 2))


def normal_inverse_gamma(theta):
    """The mean over the elements, if there are several."""
    beta = theta[3] - theta[0] ** 2 / theta[1] / 2
    return (theta[2].lgamma() - theta[2] * beta.log() - theta[1].log() / 2).mean()


def gaussian_statistics(x):
    """What an observation adds to `theta`, and the logarithm of its base measure."""
    one = torch.ones_like(x)
    return torch.stack([x, one, one / 2, x * x / 2]), -math.log(2 * math.pi) / 2


def derivative(value, at):
    return torch.autograd.grad(value, at, create_graph=True)[0]


def mean(pair):
    return pair[0] / pair.sum()


def taylor_term(log_partition, weight, pair):
    variance = pair.prod() / pair.sum() ** 2 / (pair.sum() + 1)
    return variance * derivative(derivative(log_partition, weight), weight) / 2


def minus_divergence(partition, theta, target):
    """-KL(theta || target), plus the expected log likelihood if `target` includes statistics."""
    return partition(theta) + (derivative(partition(theta), theta) * (target - theta)).sum()


def elbo(partition, theta, mix, statistics, pairs, previous, priors, decay=0.999):
    """`pairs`, `previous` and `priors` hold the weights' Beta factors and then the stability's.
    `mix(*weights)` is the mixed prior of `theta`."""
    (*weights, stability), (added, log_base) = map(mean, pairs), statistics
    mixed = mix(*weights)
    total = log_base + minus_divergence(partition, theta, mixed + added) - partition(mixed)
    shares = [stability] * len(weights) + [decay]
    for k, (pair, share) in enumerate(zip(pairs, shares, strict=True)):
        own_prior = priors[k] + share * (previous[k] - priors[k])
        total = total + minus_divergence(dirichlet, pair, own_prior) - dirichlet(own_prior)
        if k < len(weights):
            total = total - taylor_term(partition(mixed), weights[k], pair)
            total = total - taylor_term(dirichlet(own_prior), stability, pairs[-1])
    return total


def steepest_slope(value, *variables):
    return max(slope.abs().max() for slope in torch.autograd.grad(value, variables))
